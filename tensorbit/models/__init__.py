"""Any transformers architecture, with only the blocks that are in use in memory.

Start at network.py, which fills a model from a store. streaming.py then runs it block by block, and
decoder.py runs it with a KV cache. tasks.py, vocabulary.py and token_bytes.py import no torch.
"""
