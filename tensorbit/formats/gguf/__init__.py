"""Read llama.cpp's GGUF files, whoever made them. export/gguf writes them.

`header.py` parses one file, and `file.py` gives its tensors under llama.cpp's names. `model.py` gives them as a source
model has them, so that they can be judged and compared, and `likeness.py` refuses a file of another model.
`layout.py` does the same for a file that was made from `gguf_base`, by where its rows were found.
"""
