"""Paged attention: the backend interface, its CPU and CUDA implementations, the KV tensors and dense attention."""
