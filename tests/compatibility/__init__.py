"""Compatibility with earlier releases, tested through the documented API and CLI only."""
