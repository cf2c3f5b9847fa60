"""Runs a model from its packed weights. Each request is a Generation, which the Scheduler advances a step at a time.

Start at runner.py and scheduler.py. The engines are llama.py, which is compiled, and generic.py and lockstep.py,
which run transformers' forward pass on one sequence and on a batch.
"""
