"""Model-free text analysis: sentences, words, dates and entities. This package does not import torch."""
