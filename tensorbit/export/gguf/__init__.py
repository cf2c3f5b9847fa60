"""Export for llama.cpp and Ollama.

Start at `writer.py`. It takes the model's settings from `architecture.py`, its vocabulary from `tokenizer.py`, and its
weights from `blocks.py`. `modelfile.py` describes the result to Ollama.
"""
