"""Fitting and predicting on a dask.distributed cluster (the `dask` extra), with the local fit's result."""

from gpuboost.dask.prediction import predict
from gpuboost.dask.training import fit

__all__ = ["fit", "predict"]
