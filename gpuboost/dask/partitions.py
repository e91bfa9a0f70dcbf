"""Dask collections as batches of rows, and which worker fits which of them.

A partition is a block of whole rows of one collection. The partitions of `X`, `y` and the rest that have the same
position make one `Batch`, which lives on a worker. The client holds only its future.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeAlias

import dask.array
import numpy as np
from dask.delayed import Delayed
from distributed import Client, Future

from gpuboost.data.batches import Batch
from gpuboost.data.checks import as_host_array

if TYPE_CHECKING:  # Dask's data frames need pandas, which is optional.
    from dask.dataframe import DataFrame, Series

DaskCollection: TypeAlias = "dask.array.Array | DataFrame | Series"

ONE_CHUNK = -1  # The chunk size that tells Dask not to cut an axis.


def check_collection(collection: object, name: str) -> None:
    if not dask.is_dask_collection(collection) or not hasattr(collection, "to_delayed"):
        raise TypeError(f"{name} must be a Dask array, data frame or series, not {type(collection).__name__}.")


def is_array(collection: DaskCollection) -> bool:
    return isinstance(collection, dask.array.Array)


def has_known_length(collection: DaskCollection) -> bool:
    """A data frame's length is not known before it is computed, and nor is that of an array made from one."""
    return is_array(collection) and not np.isnan(collection.shape[0])


def row_partitions(collection: DaskCollection, name: str, features: DaskCollection) -> list[Delayed]:
    """The collection's blocks of whole rows. An array is cut where the features are, if both lengths are known."""
    check_collection(collection, name)
    if not is_array(collection):
        return list(collection.to_delayed())

    new_chunks: dict[int, int | tuple[int, ...]] = {}
    for axis in range(1, collection.ndim):
        if collection.numblocks[axis] > 1:
            new_chunks[axis] = ONE_CHUNK
    if has_known_length(features) and has_known_length(collection):
        if features.shape[0] != collection.shape[0]:
            raise ValueError(f"{name} has {collection.shape[0]} values for {features.shape[0]} rows.")
        new_chunks[0] = features.chunks[0]
    if new_chunks:
        collection = collection.rechunk(new_chunks)
    return list(collection.to_delayed().ravel())


def make_batch(*partitions: Any) -> Batch:
    return Batch(*partitions)


def start_batches(client: Client, collections: Mapping[str, "DaskCollection | None"]) -> list[Future]:
    """Start to compute a `Batch` for each position, so that a row's features and target meet on one worker.

    `collections` has the arguments of `fit` by name, in the order of the fields of `Batch`, so the features are first.
    """
    features = next(iter(collections.values()))
    partitions: dict[str, list[Delayed]] = {}
    for name, collection in collections.items():
        if collection is not None:
            partitions[name] = row_partitions(collection, name, features)

    counts = {name: len(blocks) for name, blocks in partitions.items()}
    if len(set(counts.values())) > 1:
        raise ValueError(f"The collections must be partitioned alike, but their partitions number {counts}.")

    batches = []
    for position in range(max(counts.values())):
        arguments = [partitions[name][position] if name in partitions else None for name in collections]
        batches.append(dask.delayed(make_batch, pure=False)(*arguments))
    return client.compute(batches)


def count_kept_rows(batch: Batch) -> int:
    """The rows that a fit keeps: those whose weight is not zero."""
    n_rows = batch.features.shape[0]
    if n_rows == 0 or batch.weight is None:
        return n_rows
    return int(np.count_nonzero(as_host_array(batch.weight) != 0))


@dataclass
class Shard:
    """One worker's batches, each by its position among the batches of all workers."""

    training: dict[int, Future] = field(default_factory=dict)
    validation: dict[int, Future] = field(default_factory=dict)


def assign_shards(client: Client, training: Sequence[Future], validation: Sequence[Future]) -> dict[str, Shard] | None:
    """The shards by their workers' addresses, or None if a batch has just been lost with its worker.

    Only workers with training rows take part, and batches without rows are left out. This waits for all batches.
    """
    batches = [*training, *validation]
    row_counts = client.gather(client.map(count_kept_rows, batches, pure=False))
    holders_by_key = client.who_has(batches)
    training_counts = row_counts[: len(training)]
    validation_counts = row_counts[len(training) :]
    if not any(training_counts):
        raise ValueError("X has no rows whose weight is above zero.")
    if not all(holders_by_key.get(batch.key) for batch in batches):
        return None

    shards: dict[str, Shard] = {}
    for position, batch in enumerate(training):
        if training_counts[position] > 0:
            address = min(holders_by_key[batch.key])
            shards.setdefault(address, Shard()).training[position] = batch

    addresses = list(shards)
    for position, batch in enumerate(validation):
        if validation_counts[position] == 0:
            continue
        holders_that_train = [address for address in holders_by_key[batch.key] if address in shards]
        if holders_that_train:
            address = min(holders_that_train)
        else:
            # The batch has to move. Such batches go to the workers in turn.
            address = addresses[(len(training) + position) % len(addresses)]
        shards[address].validation[position] = batch
    return shards
