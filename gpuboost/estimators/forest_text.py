"""What the parameters and fitted attributes of a forest mean, where `parameter_text.py` does not say it for them."""

from gpuboost.estimators.parameter_text import Text

FOREST_TEXT = {
    "n_estimators": Text("int", "The trees for each output, or for each class if there are over two."),
    "max_depth": Text("int or None", "The levels of splits. `None` is no limit."),
    "min_samples_leaf": Text(
        "int", "The fewest rows in a leaf, each as often as it was drawn, whatever their weights."
    ),
    "min_weight_fraction_leaf": Text("float", "The least weight of a leaf, as a share of that of an average sample."),
    "max_features": Text(
        'float, int, "sqrt", "log2" or None',
        "The columns that each node draws: a share, a count, or that function of their number, rounded down. `1.0` and "
        "`None` are all, which is bagging. A node that finds no split among them tries all others.",
    ),
    "bootstrap": Text(
        "bool", "Draw each tree's rows with replacement, so that a row counts a Poisson number of times."
    ),
    "max_samples": Text(
        "float, int or None",
        "The mean size of a tree's sample, as a share of the rows or as a count. `None` is as many as there are.",
    ),
    "random_splits": Text(
        "float",
        "The share of the nodes at which each column offers one random split and not its best. With 1, and without "
        "`bootstrap`, the trees are extremely randomized trees.",
    ),
    "class_weight": Text(
        '"balanced", dict, list of dict or None',
        'A factor above 0 on the weights of each class, by label. `"balanced"` gives all classes one total weight. '
        "A 0/1 matrix may have a dict for each column.",
    ),
    "n_estimators_": Text("int", "The trees for each output. They are fewer than `n_estimators` after Ctrl-C."),
    "oob_prediction_": Text(
        "ndarray of shape (n_rows,) or (n_rows, n_targets or n_classes)",
        "Each training row's prediction, or a classifier's probabilities, by the trees whose samples lack it. It is "
        "NaN if there are none, or if the row's weight is zero. `save` leaves it out.",
    ),
    "oob_score_": Text("float", "The R² or the accuracy of those predictions, with the rows' weights."),
}
