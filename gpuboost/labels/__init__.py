"""Learning the features of columns that have many labels. `data/label_features.py` says what they are.

`encoding.py` gathers them for a new model, and `continuing.py` for a warm start. `learner.py` decides which features a
column gets, and `slopes.py` and `pairs.py` add those of interactions. Their statistics come from `statistics.py`, which
averages the loss's `signals.py` over the rows that come earlier in `order.py`. `hiding.py` says how many rows are
trained on without their label, and `standing_in.py` keeps a warm start's earlier statistics from leaking.
"""
