"""Export an encoder or an image classifier as ONNX. Importing these modules needs the `onnx` extra.

`graph.py` traces a model and checks the result. `integers.py` gives it layers that keep their integers, for ONNX
Runtime, and `floats.py` layers of fp32, for TensorRT.
"""
