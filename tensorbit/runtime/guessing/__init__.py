"""Speculative decoding: guess some tokens, and have the model check them all in one step.

Every token is still chosen from the model's own logits, with the generation's own random numbers. A guess is kept
only if it is that token. So guessing changes the speed and nothing else.

Start at guesser.py, which decides what is worth checking. The guesses come from lookup.py and draft.py.
"""
