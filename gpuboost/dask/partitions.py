"""Dask collections as batches of rows, and where those are."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import dask
import numpy as np
from distributed import Client, Future

from gpuboost.data.batches import Batch
from gpuboost.data.checks import as_host_array


def check_collection(collection: Any, name: str) -> None:
    if not dask.is_dask_collection(collection) or not hasattr(collection, "to_delayed"):
        raise TypeError(f"{name} must be a Dask array, data frame or series, not {type(collection).__name__}.")


def row_partitions(collection: Any, name: str, like: Any) -> list[Any]:
    """Delayed blocks of whole rows. An array is cut like `like` where the lengths of its blocks are known."""
    check_collection(collection, name)
    if not hasattr(collection, "chunks"):
        return list(collection.to_delayed())
    chunks: dict[int, Any] = {axis: -1 for axis in range(1, collection.ndim) if collection.numblocks[axis] > 1}
    if hasattr(like, "chunks") and not np.isnan([like.shape[0], collection.shape[0]]).any():
        if like.shape[0] != collection.shape[0]:
            raise ValueError(f"{name} has {collection.shape[0]} values for {like.shape[0]} rows.")
        chunks[0] = like.chunks[0]
    return list((collection.rechunk(chunks) if chunks else collection).to_delayed().ravel())


def make_inputs(*parts: Any) -> Batch:
    return Batch(*parts)


def start_batches(client: Client, collections: Mapping[str, Any]) -> list[Future]:
    """Compute each partition's features, targets, weights and offsets together, on one worker."""
    features = next(iter(collections.values()))
    parts = {name: row_partitions(each, name, features) for name, each in collections.items() if each is not None}
    counts = {name: len(each) for name, each in parts.items()}
    if len(set(counts.values())) > 1:
        raise ValueError(f"The collections must be partitioned alike, but their partitions number {counts}.")
    columns = [parts.get(name, [None] * max(counts.values())) for name in collections]
    return client.compute([dask.delayed(make_inputs, pure=False)(*each) for each in zip(*columns, strict=True)])


def count_rows(inputs: Batch) -> int:
    """Those that a fit keeps."""
    n_rows = inputs.features.shape[0]
    return int(np.count_nonzero(as_host_array(inputs.weight) != 0)) if n_rows and inputs.weight is not None else n_rows


class Share(NamedTuple):
    """One worker's batches, by their places among all."""

    training: dict[int, Future]
    validation: dict[int, Future]


def share_out(client: Client, training: Sequence[Future], validation: Sequence[Future]) -> dict[str, Share] | None:
    """Each batch stays where it is, but validation rows go to a worker that trains. None if one was just lost."""
    futures = [*training, *validation]
    sizes, holders = client.gather(client.map(count_rows, futures, pure=False)), client.who_has(futures)
    if not any(sizes[: len(training)]):
        raise ValueError("X has no rows whose weight is above zero.")
    shares: dict[str, Share] = {}
    for place, future in enumerate(futures):
        workers = sorted(holders.get(future.key, ()))
        if not workers:
            return None
        if sizes[place] and place < len(training):
            shares.setdefault(workers[0], Share({}, {})).training[place] = future
        elif sizes[place]:
            worker = next((each for each in workers if each in shares), list(shares)[place % len(shares)])
            shares[worker].validation[place - len(training)] = future
    return shares
