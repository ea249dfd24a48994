"""Runs requests on vLLM or llama.cpp, with the compacted KV injected into their caches."""
