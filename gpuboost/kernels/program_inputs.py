"""The names and types of what a loss's traced programs may read. Each kernel set supplies all of them."""

# What a loss's programs may read for one row and one output, with each value's type.
ROW_INPUTS = {
    "score": "float64",  # the raw score
    "other_score": "float64",  # that of the next output, or else of the first: so of two outputs, the other one's
    "target": "float64",
    "weight": "float32",
    "output": "float64",  # the output's number
    "parameter": "float64",  # a number that the loss has for each output, such as a quantile's level
    "smoothing": "float64",  # another, which is 0 until `Workspace.write_parameters` sets it
    # These three are of all of the row's outputs, for a loss that couples them.
    "max_score": "float64",
    "argmax": "float64",  # the first output that has the largest score
    "sum_exp": "float32",  # the sum over the outputs, in order, of the loss's coupling term
    # These two are what `Workspace.write_derivatives` was given, for a loss that computes them from many rows.
    "gradient": "float32",
    "hessian": "float32",
}

# What the program of a ranking loss may read for a pair of rows.
PAIR_INPUTS = {
    "score_difference": "float64",  # the more relevant row's score less the other's
    "ndcg_change": "float64",  # what swapping the two rows would change in their query's NDCG
}

# A pair's terms are at most 1. Its program multiplies them by this and rounds, so that they are summed exactly.
PAIR_SCALE = 2.0**30

# What the formulas of Cox's loss may read. `Hazards` of `losses/survival.py` explains them.
HAZARD_INPUTS = {
    "shifted_score": "float64",  # a row's score less the highest
    "risk": "float64",
    "baseline": "float64",
    "step_weight": "float64",
    "present_risk": "float64",  # the weighted risk of a step's events and its survivors
    "survivors_risk": "float64",
}

# What `Loss.follow_residuals` reads for one output.
READING_INPUTS = {"parameter": "float64", "typical_residual": "float64", "total_rate": "float64"}
