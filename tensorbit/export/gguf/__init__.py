"""Export for llama.cpp and Ollama.

Start at `writer.py`. It takes the model's settings from `architecture.py`, its vocabulary from `tokenizer.py` and
`prompts.py`, and its weights from `blocks.py`. For any other family, `locating.py` finds the weights in the converter's
file, and `based.py` replaces them. `modelfile.py` and `go_template.py` describe the result to Ollama.
"""
