"""The engine interface, and its native and external implementations."""
