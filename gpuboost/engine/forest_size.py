"""Refusing a forest that will be too large, as soon as its first trees show it.

A system may grant more memory than it has, and then end the process that uses it, hours into the fit.
"""

from collections.abc import Sequence

from gpuboost.engine.booster import Booster
from gpuboost.kernels.records import BRANCH
from gpuboost.model.forest import NODE_LIMIT, Forest

GIBIBYTE = 1 << 30
PACKED_NODE_BYTES = BRANCH["float32"].itemsize + 8  # the least that `Forest.packed` adds, with the node's value
HOW_TO_SHRINK = "or make the trees smaller with min_samples_leaf, max_samples or max_leaf_nodes."


def require_few_enough_nodes(parts: Sequence[Forest], n_estimators: int) -> None:
    """Raise ValueError if the kernels could not number the nodes of `n_estimators` rounds like those of the parts."""
    nodes_per_round = sum(len(part.nodes) for part in parts) / sum(part.n_rounds for part in parts)
    if nodes_per_round * n_estimators >= NODE_LIMIT:
        raise ValueError(
            f"With n_estimators={n_estimators} the forest would have about {nodes_per_round * n_estimators:,.0f} "
            f"nodes, and a model must have fewer than {NODE_LIMIT:,}. "
            f"Set n_estimators to at most {int((NODE_LIMIT - 1) / nodes_per_round)}, {HOW_TO_SHRINK}"
        )


def require_memory(parts: Sequence[Forest], n_estimators: int) -> None:
    """Raise MemoryError if the host could not hold `n_estimators` such rounds, and predict with them."""
    import psutil

    held_bytes = sum(table.nbytes for part in parts for table in part.tables().values())
    packed_bytes = sum(len(part.nodes) for part in parts) * PACKED_NODE_BYTES
    bytes_per_round = (held_bytes + packed_bytes) / sum(part.n_rounds for part in parts)
    needed_bytes = bytes_per_round * n_estimators
    free_bytes = psutil.virtual_memory().available + held_bytes
    if needed_bytes > free_bytes:
        raise MemoryError(
            f"With n_estimators={n_estimators} the forest would need about {needed_bytes / GIBIBYTE:,.1f} GiB, and "
            f"the host has {free_bytes / GIBIBYTE:,.1f} GiB of free memory. "
            f"Set n_estimators to at most {int(free_bytes / bytes_per_round)}, {HOW_TO_SHRINK}"
        )


class SizeGuard:
    """Watches the boosters that grow a forest between them."""

    def __init__(self, boosters: Sequence[Booster], n_estimators: int) -> None:
        self.boosters = boosters
        self.n_estimators = n_estimators
        self.has_checked_memory = False

    def check(self) -> None:
        """Memory is checked only once, so that another process's passing need cannot end a long fit."""
        parts = [rounds.forest for booster in self.boosters for rounds in booster.finished if rounds.forest.n_rounds]
        if not parts:
            return
        if not self.has_checked_memory:
            require_memory(parts, self.n_estimators)
            self.has_checked_memory = True
        require_few_enough_nodes(parts, self.n_estimators)
