"""A transformers architecture, loaded one block at a time."""
