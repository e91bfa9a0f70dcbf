"""Models for other runtimes. An export reads the float64 matrix that the estimator's `encode` gives, or the columns.

`to_lightgbm.py`, `to_onnx.py` and `to_treelite.py` each need their own library, so they are imported only when they are
used. `links.py`, `names.py` and `descriptions.py` have what several of them must say about a model.

- For LightGBM, `near_zero.py` deals with the numbers that it takes for zero.
- For ONNX, `onnx_graph.py` collects a graph's steps. `onnx_columns.py` has those that do the work of `encode`,
  `onnx_labels.py` those that match labels, and `onnx_outputs.py` those that follow the trees.
"""
