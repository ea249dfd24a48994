"""The adapter for llama.cpp."""
