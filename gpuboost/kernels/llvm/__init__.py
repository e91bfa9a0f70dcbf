"""Prediction on a CPU, by small kernels that LLVM compiles directly.

Importing Numba and compiling with it takes seconds, which a service's first request must not wait for. These kernels
need only llvmlite, Numba's binding to LLVM, and can spell out the vector instructions that make batches fast.

    kernels.py       the kernel set, which chooses between the next two
    walking.py       a few rows, or sparse ones, a node at a time
    scanning.py      many rows, a split at a time, with the trees as scan_layout.py arranges them
    formulas.py      the links, from the instructions of steps.py
    language.py      how these kernels are written; compiler.py compiles and calls them
"""
