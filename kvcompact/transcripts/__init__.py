"""Reads a conversation from a file of API messages, a dataset or an agent's session log."""
