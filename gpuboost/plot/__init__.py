"""Plots of a fitted model, with matplotlib (the `plot` extra). Each takes an optional `ax` and returns it."""

from gpuboost.plot.curves import cv_curves, learning_curves
from gpuboost.plot.effects import coordinate_functions, importance, partial_dependence
from gpuboost.plot.tree import tree

__all__ = ["coordinate_functions", "cv_curves", "importance", "learning_curves", "partial_dependence", "tree"]
