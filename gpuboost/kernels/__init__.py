"""One protocol in three forms: portable, CPU and CUDA. Only this package knows of Numba, llvmlite and CuPy."""
