# The jobs' environment, for `--sdm conda`. The package itself is the one that runs the workflow.
channels:
  - conda-forge
dependencies:
  - python=3.11
  - pip
  - pip:
      - charset-normalizer==3.5.3
      - filelock==4.7.0
      - httpx2==2.18.2
      - huggingface_hub==2.8.0
      - Jinja2==3.1.6
      - jsonschema==4.26.0
      - llguidance==1.9.1
      - networkx==3.6.1
      - numba==0.68.1
      - numpy==2.4.6
      - pandas==3.1.2
      - pillow==13.0.0
      - psutil==7.2.2
      - pyarrow==27.0.0
      - pydantic==2.14.4
      - PyYAML==6.0.5
      - safetensors==0.8.0
      - scipy==1.17.1
      - snakemake==9.27.2
      - tenacity==9.2.1
      - tokenizers==0.23.3
      - torch==2.13.0
      - transformers==5.27.1
      - gguf==0.19.0
      - ijson==3.6.0
      - protobuf==7.37.1
      - pyzstd==0.20.1
      - sentencepiece==0.2.3
      # For the export stage.
      - compressed-tensors==0.21.0
      - onnx==1.24.0
      - onnxruntime==1.32.0
      - onnxscript==0.7.2
