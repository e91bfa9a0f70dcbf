"""The scikit-learn face of the engine.

base.py            what all estimators do once fitted; regressor.py and its neighbours add `fit` and `predict`
task.py            what is particular to a kind of target
fitting.py         one fit, from the user's arguments to a `FitResult`
forests.py         bagging and random forests; forest_fitting.py has their parameters and their fit
search.py          the cross-validating estimators, which wrap a plain one
parameters.py      the parameters; their rules and their text are in rules.py and parameter_text.py
"""
