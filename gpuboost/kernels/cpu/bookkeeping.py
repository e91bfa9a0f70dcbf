"""The functions of `tree_builder.py` as operations of a team. They are short and serial, so one thread does each."""

from gpuboost.kernels import tree_builder
from gpuboost.kernels.cpu.state import State


def widen_draws(state: State, thread: int) -> None:
    if thread == 0:
        tree_builder.widen_draws(state)


def choose_splits(state: State, thread: int) -> None:
    if thread == 0:
        tree_builder.choose_splits(state)


def settle_values(state: State, thread: int) -> None:
    if thread == 0:
        tree_builder.settle_values(state)


def close_trees(state: State, thread: int) -> None:
    if thread == 0:
        tree_builder.close_trees(state)
