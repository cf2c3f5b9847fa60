"""Runs a model from its packed weights. Each request is a Generation, which an Engine advances a step at a time.

Start at runner.py. The engines are llama.py, which is compiled, and generic.py, which runs transformers' forward pass.
"""
