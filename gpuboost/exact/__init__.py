"""Arithmetic that rounds alike on every device: traced expressions, exp and log, hashes and sums."""
