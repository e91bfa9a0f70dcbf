"""Dask collections as batches of rows, and which worker fits which of them.

A partition is a block of whole rows of one collection. A partition of `X`, with the same rows of `y` and the rest,
makes one `Batch`, which lives on a worker. The client holds only its future.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice, pairwise
from typing import TYPE_CHECKING, Any, TypeAlias

import dask.array
import numpy as np
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Alias
from distributed import Client, Future

from gpuboost.data.batches import Batch
from gpuboost.data.checks import as_host_array
from gpuboost.data.integers import concatenate_exactly
from gpuboost.data.target_matrix import column_names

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


def array_partitions(array: dask.array.Array, name: str, features: DaskCollection) -> list[Delayed]:
    """An array's blocks of whole rows. It is cut where the features are, if both lengths are known."""
    new_chunks: dict[int, int | tuple[int, ...]] = {}
    for axis in range(1, array.ndim):
        if array.numblocks[axis] > 1:
            new_chunks[axis] = ONE_CHUNK
    if has_known_length(features) and has_known_length(array):
        require_same_length(name, array.shape[0], features.shape[0])
        new_chunks[0] = features.chunks[0]
    if new_chunks:
        array = array.rechunk(new_chunks)
    return list(array.to_delayed().ravel())


def require_same_length(name: str, n_values: int, n_rows: int) -> None:
    if n_values != n_rows:
        raise ValueError(f"{name} has {n_values} values for {n_rows} rows.")


def as_tuple(*partitions: Any) -> tuple[Any, ...]:
    return partitions


def frame_partitions(frames: Sequence["DataFrame | Series"]) -> list[list[Delayed]]:
    """[frame, position]: the partitions of data frames and series that have equally many.

    They are planned as one query, so that what they share is computed once. Planned apart, `X` and `y` would each get
    their own run of a merge or a shuffle, and their rows might come out in different orders.
    """
    first, *others = frames
    together = first.map_partitions(
        as_tuple, *others, meta=(None, object), enforce_metadata=False, clear_divisions=True
    )
    # Tuning would join small files into larger partitions, in groups that depend on the columns that are selected.
    with dask.config.set({"optimization.tune.active": False}):
        tuples = with_mended_aliases(together.to_delayed())
    return [[partitions[index] for partitions in tuples] for index in range(len(frames))]


def with_mended_aliases(partitions: Sequence[Delayed]) -> list[Delayed]:
    """A frame's partitions, in a graph where each alias knows its own key.

    Those of `from_delayed(verify_meta=False)` do not, and Dask would make a cycle of them when it optimises an array.
    """
    graph = dict(partitions[0].dask)
    graph |= {key: Alias(key, task.target) for key, task in graph.items() if isinstance(task, Alias)}
    layer = f"mended-{partitions[0].key[0]}"
    layers = HighLevelGraph.from_collections(layer, graph)
    return [Delayed(partition.key, layers, layer=layer) for partition in partitions]


def row_partitions(collections: Mapping[str, "DaskCollection | None"]) -> dict[str, list[Delayed]]:
    """The blocks of whole rows of those collections that are given, by name. The features come first."""
    features = next(iter(collections.values()))
    partitions = {}
    frames_by_count: dict[int, dict[str, DaskCollection]] = {}
    for name, collection in collections.items():
        if collection is None:
            continue
        check_collection(collection, name)
        if is_array(collection):
            partitions[name] = array_partitions(collection, name, features)
        else:
            frames_by_count.setdefault(collection.npartitions, {})[name] = collection
    for frames in frames_by_count.values():
        partitions.update(zip(frames, frame_partitions(list(frames.values())), strict=True))
    return partitions


def count_rows(partition: Any) -> int:
    return partition.shape[0]


def join_rows(spans: Sequence[slice], *partitions: Any) -> Any:
    """One array of a span of rows from each of these partitions. A frame of several targets keeps their names."""
    joined = concatenate_exactly([as_host_array(each)[span] for each, span in zip(partitions, spans, strict=True)])
    names = column_names(partitions[0])
    return type(partitions[0])(joined, columns=list(names)) if names else joined


def cut_anew(
    client: Client, partitions: Sequence[Future], lengths: Sequence[int], new_lengths: Sequence[int]
) -> list[Future | None]:
    """The same rows in partitions of other lengths, with None for an empty one."""
    bounds = np.cumsum([0, *lengths])
    new_partitions: list[Future | None] = []
    for start, stop in pairwise(np.cumsum([0, *new_lengths])):
        starts = np.maximum(bounds[:-1], start) - bounds[:-1]
        stops = np.minimum(bounds[1:], stop) - bounds[:-1]
        overlapping = np.flatnonzero(starts < stops).tolist()
        spans = [slice(starts[position], stops[position]) for position in overlapping]
        sources = [partitions[position] for position in overlapping]
        new_partitions.append(client.submit(join_rows, spans, *sources, pure=False) if sources else None)
    return new_partitions


def make_batch(*partitions: Any) -> Batch:
    return Batch(*partitions)


def start_batches(client: Client, collections: Mapping[str, "DaskCollection | None"]) -> list[Future]:
    """Make a `Batch` for each partition of the features, so that a row's features and target meet on one worker.

    `collections` has the arguments of `fit` by name, in the order of the fields of `Batch`, so the features are first.
    Rows are paired by their order, as in a local fit.
    """
    futures = compute_together(client, row_partitions(collections))
    lengths = client.gather({name: client.map(count_rows, each, pure=False) for name, each in futures.items()})
    feature_lengths = lengths[next(iter(collections))]

    arguments: list[Sequence[Future | None]] = []  # [argument, position]
    for name in collections:
        if name not in futures:
            arguments.append([None] * len(feature_lengths))
        elif lengths[name] == feature_lengths:
            arguments.append(futures[name])
        else:
            require_same_length(name, sum(lengths[name]), sum(feature_lengths))
            arguments.append(cut_anew(client, futures[name], lengths[name], feature_lengths))
    return client.map(make_batch, *arguments, pure=False)


def compute_together(client: Client, partitions: Mapping[str, Sequence[Delayed]]) -> dict[str, list[Future]]:
    """Start all partitions in one graph, so that the tasks that they share run once."""
    futures = iter(client.compute(list(chain.from_iterable(partitions.values()))))
    return {name: list(islice(futures, len(each))) for name, each in partitions.items()}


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
