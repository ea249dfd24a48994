"""Stores KV blocks outside the page pool, in host memory and on disk."""
