"""SHAP values as sparse arrays. A column that none of an output's trees tests has the value zero in every row.

So the kernels get a slot only for each player and output that some split credits, and time and memory follow the trees,
however many columns there are. Any column that is tested has a value in nearly every row, even where it is absent.
"""

import numpy as np
from scipy.sparse import csr_array

from gpuboost.array_types import HostArray
from gpuboost.explain.pairs import PAIR_SHARE, count_players
from gpuboost.explain.shapley import all_walks, player_of_node
from gpuboost.kernels.arrays import to_host
from gpuboost.model.model import Model
from gpuboost.model.rows import EncodedRows


class Slots:
    """The pairs of an output and a player that may have a value, numbered by output and then by player."""

    def __init__(self, model: Model) -> None:
        schema, forest = model.schema, model.forest
        self.n_players = count_players(schema)
        self.outputs = np.arange(model.n_outputs)
        node_keys = self.key(forest.output_of_node, player_of_node(model))

        # The columns of pairs get a share of those, and the offset is its own value.
        players = [*range(len(schema.kinds), self.n_players), *(column for pair in schema.pairs for column in pair)]
        if schema.offset_column is not None:
            players.append(schema.offset_column)
        other_keys = self.key(self.outputs[:, None], np.array(players, np.int64))
        self.keys = np.union1d(node_keys[~forest.is_leaf], other_keys)  # [slot]
        self.of_node = np.searchsorted(self.keys, node_keys)  # A leaf's means nothing.

    def key(self, output: HostArray | int, player: HostArray | int) -> HostArray:
        return np.asarray(output * self.n_players + player)

    def of_player(self, player: int) -> HostArray:
        """[output]: the slots of a player who has one for every output."""
        return np.searchsorted(self.keys, self.key(self.outputs, player))

    def of_output(self, output: int, n_columns: int) -> tuple[slice, HostArray]:
        """The slots of an output's columns, and those columns."""
        first, stop = np.searchsorted(self.keys, self.key(output, np.array([0, n_columns])))
        return slice(first, stop), self.keys[first:stop] % self.n_players


def sparse_shap_values(model: Model, rows: EncodedRows) -> list[csr_array]:
    """For each output, the numbers of `shap_values` as [row, column]. It needs `rows.kernels.active()`."""
    schema = model.schema
    n_columns = len(schema.kinds)
    slots = Slots(model)
    trees = model.forest.packed(rows.matrix.dtype)
    credits = rows.kernels.add_shap_values(rows.matrix, trees, all_walks(model, slots.of_node), (len(slots.keys), 1))
    values = np.require(to_host(credits)[:, :, 0], requirements=["C", "W"])

    for player, columns in enumerate(schema.pairs, start=n_columns):
        for column in columns:
            values[:, slots.of_player(column)] += PAIR_SHARE * values[:, slots.of_player(player)]
    if schema.offset_column is not None and rows.offset is not None:
        values[:, slots.of_player(schema.offset_column)] = model.link.offset_by_output(rows.offset, model.n_outputs)

    by_output = (slots.of_output(output, n_columns) for output in range(model.n_outputs))
    return [spread_out(values[:, own_slots], columns, n_columns) for own_slots, columns in by_output]


def spread_out(values: HostArray, columns: HostArray, n_columns: int) -> csr_array:
    """The sparse array that has `values` in those of its columns. It may take over their memory."""
    n_rows = len(values)
    index_type = np.int32 if values.size <= np.iinfo(np.int32).max else np.int64
    row_starts = np.arange(n_rows + 1, dtype=index_type) * len(columns)
    result = csr_array((values.ravel(), np.tile(columns.astype(index_type), n_rows), row_starts), (n_rows, n_columns))
    result.eliminate_zeros()
    return result
