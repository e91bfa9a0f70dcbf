"""What each parameter and each fitted attribute means, written once.

The estimators' docstrings are assembled from this, and so are `help()` and a notebook's display. A test holds the
tables in docs/parameters.md to it.
"""

import inspect
import textwrap
from collections.abc import Callable, Mapping
from dataclasses import fields
from typing import Any, NamedTuple, TypeVar

Class = TypeVar("Class", bound=type[Any])

LINE_WIDTH = 88
INDENT = "    "


class Text(NamedTuple):
    allowed: str  # the types, or the values
    meaning: str


PARAMETER_TEXT = {
    "loss": Text("str", "What the fit minimises. Each estimator has its own choices."),
    "quantile": Text("float, list of float or None", 'The level, or the rising levels, of `loss="quantile"`.'),
    "calibrate_quantiles": Text(
        "bool", "Whether held-out predictions shift each quantile, so that it lies above its share of new rows."
    ),
    "class_weight": Text(
        '"balanced", dict, list of dict or None',
        'A factor above 0 on the weights of each class, by label. `"balanced"` gives all classes one total weight. '
        "It weighs validation rows too. A 0/1 matrix may have a dict for each column.",
    ),
    "n_estimators": Text(
        'int or "auto"',
        "The rounds. A round grows one tree for each output, or for each class if there are over two. "
        '`"auto"` chooses them on held-out rows and then learns from all rows. With early stopping it is 10,000.',
    ),
    "learning_rate": Text(
        'float or "auto"',
        'The factor on every leaf. `"auto"` rises with the number of rows, and is 0.1 if you give `n_estimators`.',
    ),
    "init": Text('"zero" or None', '`None` starts from the best constant, and `"zero"` from 0.'),
    "max_depth": Text(
        'int, None or "auto"',
        'The levels of splits. `"auto"` is 6, or 8 from 100,000 rows, or no limit with `max_leaf_nodes`.',
    ),
    "depth_spread": Text(
        'int or "auto"',
        "Each round takes a random number of levels, from 0 to this, off `max_depth`, and keeps at least one. It must "
        "be 0 without a depth limit.",
    ),
    "max_leaf_nodes": Text("int or None", "A budget of leaves, spent best first. It and `max_depth` both bind."),
    "min_samples_leaf": Text(
        'int or "auto"',
        'The fewest rows in a leaf, whatever their weights. `"auto"` is 5, more under the absolute, Huber and quantile '
        "losses, and less on few rows.",
    ),
    "max_bins": Text("int", "The bins for a numeric column, from 2 to 255."),
    "l2_regularization": Text('float or "auto"', 'Added to a leaf\'s hessian sum. It may be 0, and `"auto"` is 1.'),
    "l1_regularization": Text("float", "Taken off the magnitude of a leaf's gradient sum."),
    "min_split_gain": Text(
        "float", "A split must gain more than this. For squared error the gain is the fall in the sum of squares."
    ),
    "min_child_weight": Text("float", "The least hessian sum of a child."),
    "max_delta_step": Text(
        'float, None or "auto"',
        'The largest leaf step before shrinkage. `"auto"` bounds it under a log or logit link, for ranking and for '
        "survival.",
    ),
    "subsample": Text(
        'float or "auto"', 'Each row\'s chance to be drawn for a round. `"auto"` is 0.8, or 1 with `bootstrap`.'
    ),
    "bootstrap": Text(
        "bool", "Draw with replacement: a row counts a Poisson number of times, whose mean is `subsample`."
    ),
    "random_splits": Text(
        'float or "auto"',
        "The share of the nodes, from 0 to 1, at which each column offers one random split and not its best. The node "
        "takes the best offer.",
    ),
    "max_features": Text(
        'float or "auto"',
        'The fraction of the tree\'s columns that is tried at each node. It must be a float. `"auto"` is 0.4, but at '
        "least four columns.",
    ),
    "max_features_per_tree": Text(
        "float", "The fraction of the columns that is drawn for a round. All trees of the round share them."
    ),
    "categorical_features": Text(
        'list or "from_dtype"',
        "Positions, names or flags of columns to treat as labels, besides those of a text or categorical type.",
    ),
    "category_smoothing": Text("float", "The rows of prior for each label when a split orders a column's labels."),
    "min_samples_group": Text(
        "int",
        "The fewest rows on each side of a split of a column's labels, in a node that has more than three of them.",
    ),
    "max_label_pairs": Text('int or "auto"', "The most pairs of label columns that get a statistic of their own."),
    "summed_columns": Text(
        'list or "auto"',
        "Numeric columns whose pairwise sums and differences become features, so that splits can be diagonal.",
    ),
    "offset_column": Text(
        "str, int or None",
        "The name or position of a column of `X` that is added to the raw score, and is no feature. It takes the place "
        "of `offset` in every method.",
    ),
    "monotonic_cst": Text(
        "list, dict or None",
        "-1, 0 or 1 for all columns, or a dict by name or position. The raw score then only falls, is free, or only "
        "rises with that column.",
    ),
    "interaction_cst": Text(
        "list of lists or None",
        "Sets of columns. All splits on a path are within one set, and the columns that no set lists form one more.",
    ),
    "early_stopping": Text(
        "bool or None",
        "`None` stops early if there is validation data, `True` holds rows out if there is none, and `False` never "
        "stops.",
    ),
    "n_iter_no_change": Text("int", "The rounds without improvement after which the fit stops early."),
    "tol": Text(
        "float", "Rounds count as an improvement only if they beat the first metric by more than this, in its own unit."
    ),
    "validation_fraction": Text("float", "The share of the rows that `early_stopping=True` holds out."),
    "metrics": Text(
        "str, callable or list of them",
        "What `history_` records: names, scikit-learn's too, scorers, or functions of `(y, prediction)` and, for "
        "weighted rows, `sample_weight`. The first decides early stopping, whichever way is better.",
    ),
    "warm_start": Text(
        "bool", 'Add rounds to the fitted model, up to a total of `n_estimators`. What `"auto"` chose stays.'
    ),
    "callbacks": Text(
        "callable or list of callable",
        "Each is called for every round with `(n_rounds, {part: {metric: value}})`. If one returns `True`, the fit "
        "stops.",
    ),
    "checkpoint": Text(
        "path or None", "A file that keeps the finished rounds, so that the same fit resumes there after a break."
    ),
    "device": Text(
        '"auto", "cpu", "cuda" or "cuda:<number>"', '`"auto"` trains on a GPU if one works. The model is the same.'
    ),
    "kernels": Text(
        '"auto", "tuned" or "portable"',
        '`"tuned"` is always compiled code. `"portable"` is standard array calls, in the input\'s library. The model '
        "is the same.",
    ),
    "n_jobs": Text(
        "int or None",
        "The threads. `None` is the physical cores open to the process, within `OMP_NUM_THREADS`, and -1 is all cores.",
    ),
    "random_state": Text("int, RandomState or None", "A seed below 2**32. `None` draws a fresh one."),
    "verbose": Text('bool or "auto"', '`"auto"` shows a progress bar after two seconds, in terminals and notebooks.'),
    "param_grid": Text(
        "dict, list of dict or None",
        "The candidates, as for `GridSearchCV`, over the parameters in `parameters_`, `loss` and `loss__<name>`. "
        "The best is refitted. `None` tries a small portfolio, and combines its members into one model.",
    ),
    "cv": Text(
        "int or splitter",
        "A splitter, or a number of shuffled, stratified folds. With `fit(..., groups=...)`, a number means "
        "`GroupKFold`.",
    ),
}

ATTRIBUTE_TEXT = {
    "fingerprint_": Text(
        "str", "The SHA-256 of the trees, the loss, the classes and the columns' kinds and labels, on any device."
    ),
    "parameters_": Text("dict", "The values that were used, with nothing left automatic."),
    "members_": Text(
        "list of dict",
        "If a search combined several models into this one, each one's `weight` and `parameters`, and otherwise empty. "
        "The first is the best alone, and `parameters_` is its.",
    ),
    "n_estimators_": Text("int", "The rounds that were kept."),
    "history_": Text("dict", '`{"train": {metric: array}, "validation": {...}}`, for every round that was run.'),
    "best_score_": Text(
        "float",
        "The first metric on held-out rows: the validation rows, or the folds of a default fit or a search. Higher is "
        "better, so a loss has its sign turned. A fit that held out no rows has none.",
    ),
    "device_": Text("str", "Where the model was trained."),
    "kernels_": Text("str", 'The kernel set that trained it: `"portable"`, `"numba"` or `"cuda"`.'),
    "feature_importances_": Text("ndarray of shape (n_columns,)", "Each column's share of the gain of all splits."),
    "expected_value_": Text(
        "float or ndarray", "The training rows' weighted mean raw score, from which SHAP values count."
    ),
    "n_features_in_": Text("int", "The number of columns."),
    "feature_names_in_": Text("ndarray of shape (n_columns,)", "The columns' names, if all of them are text."),
    "classes_": Text(
        "ndarray of shape (n_classes,), (n_labels,) or (2, 2)",
        "The labels, sorted, or the positions of a 0/1 matrix's columns. Two columns each have their own 0 and 1.",
    ),
    "event_times_": Text("ndarray of shape (n_times,)", "The distinct times of the training events."),
    "model_": Text("Model", "The fitted model itself, which never changes. Its members may change between releases."),
}


def entry(heading: str, meaning: str) -> str:
    """One entry of a numpydoc section."""
    return f"{heading}\n{textwrap.fill(meaning, LINE_WIDTH, initial_indent=INDENT, subsequent_indent=INDENT)}"


def format_default(value: Any) -> str:
    return repr(value).replace("'", '"')


def documented(**own_text: Text) -> Callable[[Class], Class]:
    """Fill in `{parameters}` and `{attributes}` in an estimator's docstring. `own_text` replaces the shared text."""

    def fill_in(estimator: Class) -> Class:
        texts: Mapping[str, Text] = PARAMETER_TEXT | own_text
        defaults = {field.name: field.default for field in fields(estimator)}
        parameters = [
            entry(f"{name} : {text.allowed}, default={format_default(defaults[name])}", text.meaning)
            for name, text in texts.items()
            if name in defaults
        ]
        attributes = [
            entry(f"{name} : {text.allowed}", text.meaning)
            for name, text in (ATTRIBUTE_TEXT | own_text).items()
            if name.endswith("_") and hasattr(estimator, name)
        ]
        template = inspect.cleandoc(estimator.__doc__ or "")
        template = template.replace("{parameters}", "\n".join(parameters))
        estimator.__doc__ = template.replace("{attributes}", "\n".join(attributes))
        return estimator

    return fill_in
