"""Samples for calibration and evaluation: from a user's text or images, or the default text.

Start at `samples.read_samples`. A file passes through `decoding`, `records`, `shapes`, `documents` and `windows`.
`broad_text` needs no file, and `probes` holds the questions that judge a model's answers.
"""
