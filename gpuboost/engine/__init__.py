"""Training: from datasets and parameters to a `Model`. `training.py` is the way in.

training_data.py   bins the features and scales the targets, once for any number of fits
loop.py            the boosting loop: rounds, metrics, early stopping and callbacks
booster.py         one model in the making
grower.py          has a kernel set's workspace grow the trees
"""
