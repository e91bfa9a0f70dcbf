"""The names of `values`, `program` and `interpreter` that other packages use, in one place."""

from gpuboost.exact.interpreter import floor_log2, run, run_in_blocks
from gpuboost.exact.program import Program, Step, trace
from gpuboost.exact.values import Value, variable, where

__all__ = ["Program", "Step", "Value", "floor_log2", "run", "run_in_blocks", "trace", "variable", "where"]
