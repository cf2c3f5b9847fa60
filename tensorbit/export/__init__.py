"""Write a compressed model in another tool's format."""
