"""The request-level interface, `GenerationClient`, and its implementations for a local engine and a remote server."""
