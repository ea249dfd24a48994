"""Prompt compaction: keep a conversation of any length within a token budget. Importing it does not load torch."""
