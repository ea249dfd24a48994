"""Trains a compactor by distillation from a frozen model."""
