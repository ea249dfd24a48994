"""The HTTP server. `pipeline` handles every request; `openai`, `responses` and `anthropic` parse and serialize."""
