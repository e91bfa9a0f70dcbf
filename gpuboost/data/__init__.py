"""From what a user passes to what the engine trains on.

    Batch     the arguments of `fit`, or one batch of them, as the user gave them     sources.py
    Table     a batch's X, checked, with its columns' kinds and labels                tables.py
    Matrix    the same rows as numbers, encoded by a `Schema` and read in blocks      matrix.py
    Dataset   all batches' matrices, with their `Targets`                             dataset.py

The engine then bins a dataset, with the edges from binning.py.
"""
