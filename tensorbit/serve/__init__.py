"""An OpenAI-compatible server. Importing `app` needs the `serve` extra."""
