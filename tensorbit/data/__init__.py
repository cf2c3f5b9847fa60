"""Samples for calibration and evaluation: from a user's text or images, or text that the model writes itself.

Start at `samples.read_samples`. A file passes through `decoding`, `records`, `shapes`, `documents` and `windows`.
`own_text.sample_windows` needs no file, and `probes` holds the questions that judge a model's answers.
"""
