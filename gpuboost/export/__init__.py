"""Models for other runtimes. An export reads the float64 matrix that the estimator's `encode` gives.

`to_onnx.py` and `to_treelite.py` each need their own library, so they are imported only when they are used.
`descriptions.py` has what both must say about a model.
"""
