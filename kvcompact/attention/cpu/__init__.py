"""The CPU attention backend, which launches the Numba kernels of `kernels.cpu`."""
