"""Measure what a compressed model lost against its dense source, and judge whether it still works.

Start at `verdict.Assessment`. It reads the records of `results.py`, which `divergence.py` and `answers.py` produce.
"""
