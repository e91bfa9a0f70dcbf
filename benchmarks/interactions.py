"""The speed of SHAP interaction values beside XGBoost's, for shallow and deep trees and few and many columns.

Each library explains its own model, fitted with matched settings, so each row also gives the two models' leaves.
XGBoost's interaction values would take minutes for the larger models, so both libraries get fewer rows there.
"""

import argparse
from typing import NamedTuple

import numpy as np
import xgboost

from benchmarks.peers import MAX_BINS, Task, gpuboost_model, xgboost_parameters
from benchmarks.timing import seconds_of
from benchmarks.workloads import Workload, generate

TRAINING_ROWS = 20_000


class Case(NamedTuple):
    columns: int
    trees: int
    max_depth: int
    explained_rows: int


CASES = {
    "stumps": Case(columns=8, trees=300, max_depth=1, explained_rows=1000),
    "shallow": Case(columns=8, trees=100, max_depth=3, explained_rows=1000),
    "medium": Case(columns=28, trees=100, max_depth=6, explained_rows=64),
    "deep": Case(columns=28, trees=5, max_depth=30, explained_rows=64),
    "wide": Case(columns=300, trees=10, max_depth=6, explained_rows=64),
}


def compare(case: Case, device: str, threads: int) -> str:
    """A row of the table."""
    workload = Workload(TRAINING_ROWS, case.columns, classes=0, trees=case.trees, depth=case.max_depth)
    task = Task(workload, device, threads)
    X, y = generate(workload)
    ours = gpuboost_model(task).fit(X, y)
    theirs = xgboost.train(xgboost_parameters(task), xgboost.QuantileDMatrix(X, y, max_bin=MAX_BINS), case.trees)
    depth = ours.model_.forest.depth.max()
    our_leaves = np.count_nonzero(ours.model_.forest.is_leaf)
    their_leaves = sum(tree.count("leaf=") for tree in theirs.get_dump())

    rows = X[: case.explained_rows]
    ours.shap_interaction_values(rows[:1])  # The first call compiles.
    theirs.predict(xgboost.DMatrix(rows[:1]), pred_interactions=True)
    our_seconds = seconds_of(lambda: ours.shap_interaction_values(rows), device)
    their_seconds = seconds_of(lambda: theirs.predict(xgboost.DMatrix(rows), pred_interactions=True), device)
    return (
        f"| {case.columns} | {case.trees} of depth {depth} | {our_leaves:,}, {their_leaves:,} | {len(rows):,} "
        f"| {1000 * our_seconds:,.0f} ms | {1000 * their_seconds:,.0f} ms | {their_seconds / our_seconds:.0f} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=f"some of {', '.join(CASES)}")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()

    print("| Columns | Trees | Leaves: ours, theirs | Rows | gpuboost | XGBoost | Times as fast |")
    print("|---|---|---|---|---|---|---|")
    for name in options.cases:
        print(compare(CASES[name], options.device, options.threads), flush=True)


if __name__ == "__main__":
    main()
