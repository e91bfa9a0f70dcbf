"""Exact interaction values between the players of `shapley.py`, whose method this extends. Read that first.

Call (o − z) / term a player's *ratio*. A leaf's part of a player's Shapley value is

    the leaf's value × the integral of the product of all terms × the player's ratio.

Its part of Shapley's interaction index for two players is the same with the ratios of both. So only players that share
a path interact, and the same quadrature is exact.

An edge changes the ratio of its own player alone, and its credit is that change. So it changes the product of two
ratios by its credit times the other player's ratio, which stands as the nearest edge above on that player left it. Such
an edge is a *partner* of the split. Both edges of a split have the same partners, so the kernels add the two credits
first, and then visit each partner once. A row's work is thus the splits times the players on a path, however many
columns there are.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.explain.pairs import count_players
from gpuboost.explain.shapley import (
    NONE,
    forest_parts,
    list_edges,
    make_walk,
    player_of_node,
    quadrature_parts,
    ratios_of,
)
from gpuboost.kernels.protocol import PairWalk
from gpuboost.kernels.ragged import starts_of
from gpuboost.model.forest import Forest
from gpuboost.model.model import Model


class PairKeys(NamedTuple):
    """Gives one number to an output and two players or columns, whichever of the two is named first."""

    n_members: int

    def join(self, output: HostArray, first: HostArray, second: HostArray) -> HostArray:
        return (output * self.n_members + np.minimum(first, second)) * self.n_members + np.maximum(first, second)

    def split(self, keys: HostArray) -> tuple[HostArray, HostArray, HostArray]:
        """The output, the lower member and the higher one."""
        rest, second = np.divmod(keys, self.n_members)
        output, first = np.divmod(rest, self.n_members)
        return output, first, second


class Partners(NamedTuple):
    """Arrays as [partner], with the partners of all splits."""

    split: HostArray  # the split's node
    depth: HostArray  # of the edge that is its partner
    player: HostArray  # of that edge


def list_partners(forest: Forest, players: HostArray) -> Partners:
    """`players` is [node]. All trees are descended together, a level at a time."""
    by_level = []
    level = forest.starts[:-1]
    # As [node of the level, depth − 1]: the player of each edge above, or NONE if that player has come again since.
    above = np.empty((len(level), 0), players.dtype)
    while len(level):
        is_split = ~forest.is_leaf[level]
        splits = level[is_split]
        own_player = players[splits, None]
        above = above[is_split]
        above[above == own_player] = NONE
        places, steps = np.nonzero(above != NONE)
        by_level.append(Partners(splits[places], steps + 1, above[places, steps]))

        level = np.concatenate([forest.left[splits], forest.left[splits] + 1])
        above = np.tile(np.hstack([above, own_player]), (2, 1))
    return Partners(*map(np.concatenate, zip(*by_level, strict=True)))


class PairWalks:
    """A model's walks, which can be gone through again and again, and the slots that they credit.

    There is a slot for each output and each two players that share a path in one of its trees, which gets their
    interaction index. A player that is tested at all also has a slot with itself, which gets its SHAP value.
    """

    def __init__(self, model: Model) -> None:
        self.forest = model.forest
        self.players = player_of_node(model)
        self.numbering = PairKeys(count_players(model.schema))
        self.node_keys = self.numbering.join(self.forest.output_of_node, self.players, self.players)
        self.slot_keys = np.unique(self.node_keys[~self.forest.is_leaf])  # [slot], rising
        for part, first_node in forest_parts(self.forest):
            _, keys = self.find_partners(part, first_node)
            self.slot_keys = np.union1d(self.slot_keys, keys)

    @property
    def n_slots(self) -> int:
        return len(self.slot_keys)

    def find_partners(self, part: Forest, first_node: int) -> tuple[Partners, HostArray]:
        """Those of a part of the forest, and the key of each one's slot."""
        players = self.players[first_node:]
        partners = list_partners(part, players)
        keys = self.numbering.join(part.output_of_node[partners.split], players[partners.split], partners.player)
        return partners, keys

    def __iter__(self) -> Iterator[PairWalk]:
        """Each walk is made only when the kernels ask for it."""
        for part, first_node in forest_parts(self.forest):
            yield from self.make_walks(part, first_node)

    def make_walks(self, part: Forest, first_node: int) -> Iterator[PairWalk]:
        nodes = slice(first_node, first_node + len(part.nodes))
        slot_of_node = np.searchsorted(self.slot_keys, self.node_keys[nodes])  # A leaf's means nothing.
        edges = list_edges(part, self.players[nodes], slot_of_node, first_node)

        # The walk is done with a split when it closes the right edge, so that edge lists the partners.
        partners, keys = self.find_partners(part, first_node)
        edge_into = np.zeros(len(part.nodes), np.int64)
        edge_into[edges.nodes] = np.arange(len(edges.nodes))
        edge_of_partner = edge_into[part.left[partners.split] + 1]
        order = np.argsort(edge_of_partner, kind="stable")
        starts = starts_of(np.bincount(edge_of_partner, minlength=len(edges.nodes)))
        depths = partners.depth[order].astype(np.int32)
        slots = np.searchsorted(self.slot_keys, keys[order]).astype(np.int32)

        for points, coefficients in quadrature_parts(edges.most_columns):
            ratio_if_failing, ratio_if_passing = ratios_of(points, edges.z)
            ratios = np.stack(np.broadcast_arrays(ratio_if_failing, ratio_if_failing, ratio_if_passing), axis=1)
            yield PairWalk(make_walk(edges, points, coefficients), ratios, starts, depths, slots)
