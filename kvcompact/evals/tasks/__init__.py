"""Sweep tasks. Each task builds one context and its questions."""
