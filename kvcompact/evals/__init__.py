"""Evaluations: question answering, needle sweeps, conversation profiles, LoCoMo, capacity plans and reports."""
