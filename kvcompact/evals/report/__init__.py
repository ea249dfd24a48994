"""Renders results as tables, figures and a self-contained HTML page. Does not import torch."""
