"""The loops over pixels, for the CPU and for CUDA."""
