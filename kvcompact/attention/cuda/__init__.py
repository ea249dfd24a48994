"""The CUDA attention backend, which launches the Triton kernels of `kernels.cuda`."""
