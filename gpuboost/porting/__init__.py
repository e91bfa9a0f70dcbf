"""Coming from XGBoost, LightGBM or CatBoost. None of them is imported, and no estimator accepts their names.

- `table` has their names beside ours. The errors, `translate` and the manual all read it.
- `advice` words the errors for a name or a value that is not ours.
- `translation` is `translate`. It hands a `configuration` to `from_xgboost` or `from_lightgbm`.
- `common` has what those two share, and `forests` turns their result into a forest's parameters.
- `units` converts what depends on the scale of a loss's derivatives, and `objectives` has their own losses.
"""
