"""Arithmetic that rounds alike on every device.

- `values`, `program` and `interpreter`: a formula is written on traced values, flattened into a program, and run.
- `functions`: exp and log as such formulas.
- `hashing`: random choices that do not depend on the order in which they are made.
- `sums`: sums that do not depend on the order of their terms.
- `selection`: order statistics from such sums.
- `reductions`: counts and arg-maxima that CuPy need not compile.
"""
