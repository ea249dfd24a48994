"""Requests and the scheduler. Imports no torch."""
