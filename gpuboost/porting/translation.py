"""`translate`: another library's configuration as keyword arguments for our estimators."""

from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any

from gpuboost.porting.common import Columns
from gpuboost.porting.configuration import Configuration
from gpuboost.porting.from_lightgbm import from_lightgbm
from gpuboost.porting.from_xgboost import from_xgboost

TRANSLATORS = {"xgboost": from_xgboost, "lightgbm": from_lightgbm}


def list_columns(columns: Any) -> Columns:
    if columns is None:
        return None
    listed: Columns = None
    if isinstance(columns, Integral):
        listed = range(int(columns))
    elif isinstance(columns, Iterable) and not isinstance(columns, str):
        listed = list(columns)
    if not listed:
        raise ValueError(f"columns must be the number of columns of X, or their names, not {columns!r}.")
    return listed


def translate(params: Mapping[str, Any], library: str, *, columns: int | Iterable[Any] | None = None) -> dict[str, Any]:
    """Turn a configuration of XGBoost or LightGBM into keyword arguments for one of our estimators.

    What the configuration leaves out gets that library's default, our automatic choices are turned off, and penalties
    and rates are converted where the libraries scale a loss differently. So the model is about the same as theirs.

    Parameters
    ----------
    params : dict
        The parameters of `train`, by any of their aliases, or `get_params()` of a scikit-learn estimator. None stands
        for the default. Add the rounds as "n_estimators", or they are 100. Without an "objective" the result has no
        `loss`, which leaves it to the estimator.
    library : {"xgboost", "lightgbm"}
        Whose parameters they are.
    columns : int or list of str, optional
        The number of columns of `X`, or their names. With it, shares of the columns round to the library's own counts,
        and all columns outside the interaction constraints are known.

    Returns
    -------
    dict
        For the estimator that fits the objective. The configuration of a random forest gives those of a forest.

    Raises
    ------
    ValueError
        It names every parameter that is unknown, or that could change the model and has no equivalent.

    Examples
    --------
    >>> import gpuboost
    >>> parameters = gpuboost.translate({"objective": "binary", "num_leaves": 15, "reg_lambda": 2}, "lightgbm")
    >>> model = gpuboost.BoostingClassifier(**parameters)
    >>> model.max_leaf_nodes, model.l2_regularization, model.min_samples_leaf
    (15, 2.0, 20)
    """
    if not isinstance(library, str) or library.lower() not in TRANSLATORS:
        raise ValueError(f"library must be 'xgboost' or 'lightgbm', not {library!r}.")
    if not isinstance(params, Mapping):
        raise TypeError(f"params must be a dict, such as an estimator's `get_params()`, not {type(params).__name__}.")
    configuration = Configuration(params, library.lower())
    parameters = TRANSLATORS[configuration.library](configuration, list_columns(columns))
    configuration.finish()
    return parameters
