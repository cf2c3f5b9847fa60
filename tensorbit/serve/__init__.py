"""An OpenAI-compatible server. Start at app.py, which has the routes and needs the `serve` extra.

requests.py reads a body, inference.py and chat.py make generations of it, batcher.py runs them, and replies.py writes
the answer. encoding.py answers for a model that writes no text.
"""
