"""Sketches of offloaded keys, from which a query selects the tokens to fetch from host memory."""
