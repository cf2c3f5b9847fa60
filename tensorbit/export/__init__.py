"""Write a compressed model in another tool's format, with one module for each format.

Start at `hf.py`, the simplest. `staging.py` makes a folder appear whole, and `card.py` writes its model card.
"""
