"""Runs the presses of NVIDIA's kvpress library as arms, in a separate Python environment."""
