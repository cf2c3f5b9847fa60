"""Decide what each tensor becomes: its N:M pattern and its number format. Nothing here needs torch or the weights.

Start at plan.py, which is what every later stage reads. from_settings.py makes a plan from an inventory.
"""
