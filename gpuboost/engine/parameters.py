"""The parameters that decide a model, as the engine takes them: checked, and with nothing left automatic."""

from dataclasses import dataclass
from typing import Any, NamedTuple


class Binning(NamedTuple):
    """The parameters that the bins depend on. Fits that agree in these can share their `TrainingData`."""

    max_bins: int
    max_label_pairs: int
    summed_columns: tuple[Any, ...]
    seed: int


@dataclass(frozen=True, kw_only=True)
class Parameters:
    """Each means what the estimators' parameter of that name does. The defaults are the estimators' alone."""

    n_estimators: int
    learning_rate: float
    max_depth: int | None
    depth_spread: int
    max_leaf_nodes: int | None
    min_samples_leaf: int
    l2_regularization: float
    l1_regularization: float
    min_split_gain: float
    min_child_weight: float
    max_delta_step: float | None
    subsample: float
    bootstrap: bool
    random_splits: float
    max_features: float
    max_features_per_tree: float
    category_smoothing: float
    min_samples_group: int
    max_label_pairs: int
    summed_columns: tuple[Any, ...]
    init: str | None
    monotonic_cst: Any
    interaction_cst: Any
    max_bins: int
    random_state: int

    def __post_init__(self) -> None:
        if self.max_depth is None and self.depth_spread > 0:
            raise ValueError(
                f"depth_spread={self.depth_spread} is taken off max_depth, but the trees have no depth limit. "
                "Give max_depth an integer, or set depth_spread=0."
            )

    @property
    def samples_rows(self) -> bool:
        return self.bootstrap or self.subsample < 1

    @property
    def binning(self) -> Binning:
        return Binning(self.max_bins, self.max_label_pairs, self.summed_columns, self.random_state)
