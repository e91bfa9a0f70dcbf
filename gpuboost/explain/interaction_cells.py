"""From the slots of `pair_walks.py` to the cells of a row's matrix of interaction values, over the user's columns.

Among the players, the matrix follows shap and XGBoost. Two players' interaction index is halved between their two
cells, and a player's own cell has what is left of its SHAP value. With e(p) as the vector that marks player p:

    a SHAP value adds           the value × e(p) e(p)ᵀ
    an interaction index adds   −½ the index × (e(p) − e(q)) (e(p) − e(q))ᵀ

Over the columns, the same holds if e(p) has the player's shares of the columns: 1 for a column, and ½ for each column
of a pair with features of its own. Each row of the matrix then sums to what `shap_values` gives for its column.
"""

from itertools import pairwise, product
from typing import NamedTuple

import numpy as np
from array_api_compat import array_namespace
from scipy.sparse import coo_array, csr_array

from gpuboost.array_types import Array, HostArray
from gpuboost.data.schema import Schema
from gpuboost.explain.pair_walks import PairKeys, PairWalks
from gpuboost.explain.pairs import PAIR_SHARE
from gpuboost.kernels.arrays import convert_like
from gpuboost.kernels.ragged import places_in_lists, starts_of

INDEX_SHARE = 0.5  # of an interaction index, which each of its two cells gets


class Cells(NamedTuple):
    """Cells on or above the diagonal, each of which is a weighted sum of slots. All other cells there are zero."""

    output: HostArray  # These three are [cell].
    first: HostArray  # the lower column
    second: HostArray
    weights: csr_array  # [cell, slot]

    def take(self, cells: HostArray) -> "Cells":
        return Cells(self.output[cells], self.first[cells], self.second[cells], self.weights[cells])

    def where(self, is_kept: HostArray) -> "Cells":
        """The marked cells, in the same order."""
        return self.take(np.flatnonzero(is_kept))

    def values(self, credits: Array) -> Array:
        """From [slot, row] to [cell, row], on its device. The cells must be in the order that `list_cells` gives.

        Each step adds one more term to the cells that have one, which are the first. So no library chooses the order.
        """
        xp = array_namespace(credits)
        step_of_term = places_in_lists(np.diff(self.weights.indptr))
        by_step = np.argsort(step_of_term, kind="stable")
        slots = convert_like(self.weights.indices[by_step].astype(np.int64), credits)
        weights = convert_like(self.weights.data[by_step, None], credits)

        values = xp.zeros((len(self.output), credits.shape[1]), dtype=xp.float64, device=credits.device)
        for start, stop in pairwise(starts_of(np.bincount(step_of_term)).tolist()):
            terms = xp.take(credits, slots[start:stop], axis=0)
            terms *= weights[start:stop, :]
            values[: stop - start, :] += terms
        return values


def list_cells(schema: Schema, walks: PairWalks) -> Cells:
    """The cells that the slots bear on, those with the most terms first."""
    numbering = PairKeys(len(schema.kinds))
    output, first_player, second_player = walks.numbering.split(walks.slot_keys)
    is_index = first_player != second_player
    scale = np.where(is_index, -INDEX_SHARE, 1.0)
    # Each slot's vector, as four entries. A SHAP value has no second player to take off.
    entries = [*shares_of(schema, first_player, sign=1.0), *shares_of(schema, second_player, sign=-1.0 * is_index)]

    terms = []
    for (first, first_share), (second, second_share) in product(entries, repeat=2):
        weight = scale * first_share * second_share
        slots = np.flatnonzero((weight != 0) & (first <= second))
        terms.append((numbering.join(output[slots], first[slots], second[slots]), slots, weight[slots]))
    term_keys, term_slots, term_weights = map(np.concatenate, zip(*terms, strict=True))

    keys, term_cells = np.unique(term_keys, return_inverse=True)
    # This adds up the terms that have one cell and slot. They are eighths, so their sum is exact.
    weights = coo_array((term_weights, (term_cells, term_slots)), (len(keys), walks.n_slots)).tocsr()
    weights.eliminate_zeros()
    cells = Cells(*numbering.split(keys), weights)
    return cells.take(np.argsort(-np.diff(weights.indptr), kind="stable"))


def shares_of(schema: Schema, players: HostArray, sign: HostArray | float) -> list[tuple[HostArray, HostArray]]:
    """The players' first columns with their signed shares, and then their second. A lone column has no share there."""
    n_columns = len(schema.kinds)
    is_pair = players >= n_columns
    columns = np.column_stack([players, players])
    columns[is_pair] = np.array(schema.pairs, np.int64).reshape(-1, 2)[players[is_pair] - n_columns]
    second_share = np.where(is_pair, PAIR_SHARE, 0.0)
    return [(columns[:, 0], sign * (1 - second_share)), (columns[:, 1], sign * second_share)]
