"""Compute kernels: Triton for CUDA, Numba for CPUs, and RoPE and int8 quantization in PyTorch."""
