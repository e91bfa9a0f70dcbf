"""Fitting and predicting on a dask.distributed cluster, with the result of a local fit. It needs the `dask` extra.

A fit passes through these modules:

- `training` is `fit`. It makes attempts until one ends with a model.
- `partitions` turns the collections into batches of rows, and finds each worker's shard of them.
- `attempt` starts a task on each worker that has a shard, and watches those tasks from the client.
- `worker` is that task: an ordinary fit, whose sums go over all workers.
- `transport` carries the sums between the workers.
"""

from gpuboost.extras import needing_extra

with needing_extra("dask"):
    from gpuboost.dask.prediction import predict
    from gpuboost.dask.training import fit

__all__ = ["fit", "predict"]
