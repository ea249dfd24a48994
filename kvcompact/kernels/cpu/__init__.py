"""Numba kernels. All use of LLVM and of PyTorch's OpenMP runtime is in this package."""
