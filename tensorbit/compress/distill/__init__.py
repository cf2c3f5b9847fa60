"""Distillation: train a compressed model (the student) on the logits of its dense source (the teacher).

Start with trainer.py, which takes one step. weights.py keeps every trained weight exactly storable.
The loop around the steps is tensorbit/stages/training.py.
"""
