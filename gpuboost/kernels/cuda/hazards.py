"""The launches of `hazards.cu`, which give Cox's derivatives and loss within a recorded cycle."""

import cupy
import numpy as np

from gpuboost.array_types import Array, HostArray
from gpuboost.kernels.blocks import divide_rounding_up
from gpuboost.kernels.cuda.declarations import FIXED_SUM, NEWTON, RISK_PLACE, RISK_STEP, SPAN_PLACES, STEP_STATE
from gpuboost.kernels.cuda.launch import Records, clear, load_kernels
from gpuboost.kernels.cuda.orders import Part, upload
from gpuboost.kernels.round_queue import RiskTables

# Newton's method gets the whole card for this many iterations, and one block for any more. Few events need only that.
WIDE_ITERATIONS = 6
FINISHING_THREADS = 512
MOST_EVENTS_FOR_ONE_BLOCK = 4 * FINISHING_THREADS


def list_places(tables: RiskTables) -> HostArray:
    places = np.zeros(len(tables.row_of_place), RISK_PLACE)
    places["weight"] = tables.weight
    places["row"] = tables.row_of_place
    places["n_steps_outlasted"] = tables.n_steps_outlasted
    places["has_event"][tables.event_places] = 1
    return places


def list_steps(tables: RiskTables) -> HostArray:
    steps = np.zeros(len(tables.step_weight), RISK_STEP)
    steps["weight"] = tables.step_weight
    steps["first_place"] = tables.first_place
    steps["first_survivor"] = tables.first_survivor
    return steps


class Hazards:
    """A part's baseline hazards. `find_baselines` comes first in a round, and the other two methods read its work."""

    def __init__(self, part: Part, tables: RiskTables) -> None:
        self.part = part
        self.kernels = load_kernels("hazards", **tables.formulas)
        self.n_events = len(tables.event_places)
        self.n_steps = len(tables.step_weight)
        has_many_events = self.n_events > MOST_EVENTS_FOR_ONE_BLOCK
        self.n_wide_iterations = min(WIDE_ITERATIONS, tables.most_corrections) if has_many_events else 0
        newton = (tables.term_scale, tables.excess_limit, self.n_events, self.n_steps, tables.most_corrections)
        part.values |= {
            "n_steps": self.n_steps,
            "newton": np.array([newton], NEWTON),
            "places": Records.upload(list_places(tables)),
            "steps": Records.upload(list_steps(tables)),
            "event_places": upload(tables.event_places, np.int32),
            "highest_key": cupy.empty(1, np.uint64),
            "risks": cupy.empty(part.n_rows, np.float64),
            "later_risks": cupy.empty(part.n_rows, np.float64),
            "step_states": Records.zeros(self.n_steps, STEP_STATE),
            "excesses": Records.zeros(tables.most_corrections + 1, FIXED_SUM),
            "final_side": cupy.empty(1, np.int32),
            "baselines": cupy.empty(self.n_steps, np.float64),
            "earlier_baselines": cupy.empty(self.n_steps, np.float64),
            "terms": cupy.empty((2, self.n_events), np.float64),
        }

    def build_fenwick_tree(self, tree: Array) -> None:
        stride = 1
        while (n_entries := len(tree) // stride) > 1:
            n_spans = divide_rounding_up(n_entries, SPAN_PLACES)
            kernel = self.kernels["add_in_pairs"]
            self.part.launch_on_spans(kernel, n_spans, tree=tree, n_entries=n_entries, stride=stride)
            stride *= SPAN_PLACES

    def find_baselines(self) -> None:
        part = self.part
        clear(part.values["highest_key"])
        clear(part.values["excesses"].memory)
        part.launch(self.kernels["find_highest_score"], part.n_rows)
        part.launch(self.kernels["list_risks"], part.n_rows)
        self.build_fenwick_tree(part.values["later_risks"])
        part.launch(self.kernels["start_baselines"], self.n_steps)
        for iteration in range(self.n_wide_iterations):
            part.launch(self.kernels["sum_pulls"], self.n_events, iteration=iteration)
            part.launch(self.kernels["correct_baselines"], self.n_steps, iteration=iteration)
            part.launch(self.kernels["sum_excess"], self.n_steps, iteration=iteration)
        remaining = part.values | {"iteration": self.n_wide_iterations}
        self.kernels["finish_iterations"].launch((1,), FINISHING_THREADS, remaining)
        part.launch(self.kernels["settle_baselines"], self.n_steps)

    def derive(self) -> None:
        self.build_fenwick_tree(self.part.values["earlier_baselines"])
        self.part.launch(self.kernels["derive_hazards"], self.part.n_rows)

    def measure_loss(self, sums: Records) -> None:
        self.part.launch(self.kernels["list_likelihood_terms"], self.n_events, sums=sums)
        self.part.sum_terms(sums, 2, self.n_events)
