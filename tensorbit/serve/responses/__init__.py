"""OpenAI's Responses API, without its stored state. request.py turns a request into a chat, and reply.py answers it."""
