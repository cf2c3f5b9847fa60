"""Any transformers architecture, with only the blocks that are in use in memory.

Start at network.py, which fills a model from a store. streaming.py then runs it block by block, and
batch_generation.py generates from it. tasks.py, vocabulary.py and token_bytes.py import no torch.
"""
