"""Converts the messages and tools of the Messages and Responses APIs, for the server and for transcripts."""
