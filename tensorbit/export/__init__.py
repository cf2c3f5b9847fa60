"""Write a compressed model in another tool's format, with one module for each format.

Start at `exporters.py`, which says what each offers, and then `hf.py`, the simplest. `conversion.py` turns our integers
into another runtime's, `staging.py` makes a folder appear whole, and `card.py` writes its model card.
"""
