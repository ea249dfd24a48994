"""The `profile` command: replays a conversation and measures memory and latency at each turn."""
