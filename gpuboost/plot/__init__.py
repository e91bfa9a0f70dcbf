"""Plots of a fitted estimator or search, with matplotlib (the `plot` extra).

Each function draws on the `ax` that it is given, or else on a new figure, and returns the axes.
"""

from gpuboost.extras import needing_extra

with needing_extra("plot"):
    from gpuboost.plot.bars import importance, interactions
    from gpuboost.plot.curves import cv_curves, learning_curves
    from gpuboost.plot.effects import coordinate_functions, partial_dependence
    from gpuboost.plot.reliability import calibration
    from gpuboost.plot.tree import tree

__all__ = [
    "calibration",
    "coordinate_functions",
    "cv_curves",
    "importance",
    "interactions",
    "learning_curves",
    "partial_dependence",
    "tree",
]
