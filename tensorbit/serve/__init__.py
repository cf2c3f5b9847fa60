"""An OpenAI-compatible server: requests.py reads a body, batcher.py runs it, and replies.py writes the answer.

Start at app.py, which has the routes and needs the `serve` extra.
"""
