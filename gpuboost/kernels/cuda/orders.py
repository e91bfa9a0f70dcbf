"""The launches that sort the scores within a recorded cycle, for ranking and for the metrics of orders.

`ordered.cu` explains places and segments. Each class allocates its buffers when it is made, and then only launches.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import cupy
import numpy as np

from gpuboost.array_types import Array, HostArray
from gpuboost.exact.functions import exp
from gpuboost.exact.program import Program
from gpuboost.kernels.blocks import divide_rounding_up
from gpuboost.kernels.cuda.declarations import SORT_SPAN, SPAN_PLACES, SPAN_THREADS
from gpuboost.kernels.cuda.launch import Kernel, Records, Shapes, launch_on_items, load_kernels
from gpuboost.kernels.formulas import trace_formula
from gpuboost.kernels.protocol import Queries
from gpuboost.kernels.ragged import starts_of
from gpuboost.kernels.round_queue import ExitTables


def upload(values: HostArray, dtype: type) -> Array:
    return cupy.asarray(np.ascontiguousarray(values, dtype))


class Part:
    """The training or the validation rows of a workspace, with the arguments of the kernels that work on them."""

    def __init__(self, workspace_values: dict[str, Any], rows: slice, shapes: Shapes) -> None:
        self.shapes = shapes
        self.n_rows = rows.stop - rows.start
        self.n_outputs = len(workspace_values["scores"])
        self.values = {name: workspace_values[name] for name in ("settings", "loop_state", "scores", "derivatives")}
        self.values |= {"first_row": rows.start, "n_rows": self.n_rows, "values": workspace_values["scores"][0, rows]}

    def launch(self, kernel: Kernel, n_items: int, **changes: Any) -> None:
        """Launch a kernel whose threads take one item at a time."""
        launch_on_items(kernel, n_items, self.values | changes, self.shapes)

    def launch_on_spans(self, kernel: Kernel, n_spans: int, /, **changes: Any) -> None:
        kernel.launch((self.shapes.blocks(n_spans, 1),), SPAN_THREADS, self.values | changes)

    def sum_terms(self, sums: Records, n_sums: int, n_terms: int) -> None:
        """Add up the lists in `terms`, one for each sum."""
        threads = self.shapes.row_threads
        grid = (self.shapes.blocks(n_terms, threads, n_sums), n_sums)
        load_kernels("sorting")["sum_terms"].launch(grid, threads, self.values | {"sums": sums, "n_terms": n_terms})


def cut_spans(segment_starts: HostArray) -> HostArray:
    """SORT_SPAN records. Short segments share a span, and count as one segment when runs are merged."""
    lengths = np.diff(segment_starts)
    spans = []
    first = 0
    while first < len(lengths):
        start = int(segment_starts[first])
        n_fitting = int(np.searchsorted(segment_starts, start + SPAN_PLACES, side="right")) - 1 - first
        following = first + max(n_fitting, 1)
        stop = int(segment_starts[following])
        longest_piece = min(int(lengths[first:following].max()), SPAN_PLACES)
        for piece_start in range(start, stop, SPAN_PLACES):
            spans.append((piece_start, min(piece_start + SPAN_PLACES, stop), start, stop, longest_piece))
        first = following
    return np.array(spans, SORT_SPAN)


class Sorter:
    """Sorts a part's rows within segments. It keeps the part's `keys` and `rows` at the buffers that are in order."""

    def __init__(self, part: Part, segment_of_place: HostArray | None = None, rows: HostArray | None = None) -> None:
        """Without segments all rows are one. Without `rows`, which is the order of ties, that is by their numbers."""
        self.part = part
        self.kernels = load_kernels("sorting")
        n_rows = part.n_rows
        segment_starts = np.array([0, n_rows]) if segment_of_place is None else starts_of(np.bincount(segment_of_place))
        self.longest_segment = int(np.diff(segment_starts).max())
        spans = cut_spans(segment_starts)
        self.n_spans = len(spans)
        part.values |= {
            "spans": Records.upload(spans),
            "n_spans": len(spans),
            "n_segments": len(segment_starts) - 1,
            "segment_starts": upload(segment_starts, np.int32),
            "segment_of_place": None if segment_of_place is None else upload(segment_of_place, np.int32),
            "first_rows": None if rows is None else upload(rows, np.int32),
            "keys": cupy.empty(n_rows, np.uint64),
            "rows": cupy.empty(n_rows, np.int32),
            "merged_keys": cupy.empty(n_rows, np.uint64),
            "merged_rows": cupy.empty(n_rows, np.int32),
            "place_sums": cupy.empty(n_rows + 1, np.int64),
            "span_sums": cupy.empty(n_rows // SPAN_PLACES + 1, np.int64),
        }

    def sort(self, *, is_falling: bool = False) -> None:
        """By the part's `values`."""
        self.part.launch_on_spans(self.kernels["sort_spans"], self.n_spans, is_falling=is_falling)
        run_length = SPAN_PLACES
        while run_length < self.longest_segment:
            self.part.launch_on_spans(self.kernels["merge_runs"], self.n_spans, run_length=run_length)
            self.take_merged()
            run_length *= 2

    def take_merged(self) -> None:
        values = self.part.values
        values["keys"], values["merged_keys"] = values["merged_keys"], values["keys"]
        values["rows"], values["merged_rows"] = values["merged_rows"], values["rows"]

    def sum_in_order(self, amounts: Array, **buffers: Array) -> None:
        """Leave the prefix sums of int64 amounts, as [row], for `sum_before` to read. `buffers` replace the part's."""
        n_spans = divide_rounding_up(self.part.n_rows + 1, SPAN_PLACES)
        self.part.launch_on_spans(self.kernels["sum_within_spans"], n_spans, amounts=amounts, **buffers)
        self.part.launch_on_spans(self.kernels["sum_over_spans"], 1, **buffers)


class RankedQueries:
    """A part's rows by query and by falling score. The methods that prepare work return what launches it."""

    def __init__(self, part: Part, queries: Queries) -> None:
        self.part = part
        self.queries = queries
        self.sorter = Sorter(part, queries.query, queries.rows)
        self.needs_gain_sums = False
        part.values["gain"] = upload(queries.gain, np.int64)

    def rank(self) -> None:
        self.sorter.sort(is_falling=True)
        if self.needs_gain_sums:
            self.sorter.sum_in_order(self.part.values["gain"])

    def prepare_lambdas(self, row_scale: HostArray, program: Program) -> Callable[[], None]:
        return partial(
            self.part.launch,
            load_kernels("pairs", evaluate=program)["sum_pairs"],
            self.part.n_rows,
            ndcg_per_gain=upload(self.queries.ndcg_per_gain, np.float64),
            row_scale=upload(row_scale, np.float64),
            truncation_level=self.queries.truncation_level,
        )

    def prepare_ndcg(self, gain_factor: HostArray) -> Callable[[Records], None]:
        if not self.needs_gain_sums:
            self.needs_gain_sums = True
            self.part.values["terms"] = cupy.empty(self.part.n_rows, np.float64)
        return partial(self.measure_ndcg, upload(gain_factor, np.float64))

    def measure_ndcg(self, gain_factor: Array, sums: Records) -> None:
        part = self.part
        part.launch(self.sorter.kernels["list_ndcg_terms"], part.n_rows, gain_factor=gain_factor, sums=sums)
        part.sum_terms(sums, 1, part.n_rows)


class RankedHits:
    """As `RankedQueries`, for mean average precision, which has an order of ties and gains of its own."""

    def __init__(self, part: Part, queries: Queries) -> None:
        self.part = part
        self.sorter = Sorter(part, queries.query, queries.rows)
        self.kernel = load_kernels("precisions")["list_hit_terms"]
        self.is_relevant = upload(queries.gain, np.int64)
        part.values["terms"] = cupy.empty(part.n_rows, np.float64)

    def rank(self) -> None:
        self.sorter.sort(is_falling=True)
        self.sorter.sum_in_order(self.is_relevant)

    def prepare(self, hit_factor: HostArray) -> Callable[[Records], None]:
        return partial(self.measure, upload(hit_factor, np.float64))

    def measure(self, hit_factor: Array, sums: Records) -> None:
        self.part.launch(self.kernel, self.part.n_rows, hit_factor=hit_factor, sums=sums)
        self.part.sum_terms(sums, 1, self.part.n_rows)


class Areas:
    """The half wins of some classes. A softmax's probabilities are sorted, and else the scores themselves."""

    def __init__(self, part: Part, classes: HostArray, whole_weight: HostArray, positives: list[int]) -> None:
        self.part = part
        self.positives = positives
        self.sorter = Sorter(part)
        self.kernels = load_kernels("areas", exponential=trace_formula(exp))
        values = part.values
        values["classes"] = upload(classes, np.int32)
        values["whole_weights"] = upload(whole_weight, np.int64)
        values["terms"] = cupy.empty(part.n_rows, np.float64)
        self.values_by_label: list[dict[str, Array]] = []
        if classes.ndim == 2:
            values["negative_weights"] = upload(whole_weight * (classes != 1), np.int64)
            by_label = {name: values[name] for name in ("classes", "whole_weights", "negative_weights")}
            by_label["values"] = values["scores"][:, values["first_row"] : values["first_row"] + part.n_rows]
            self.values_by_label = [{name: each[label] for name, each in by_label.items()} for label in positives]
        elif part.n_outputs == 1:
            (positive_class,) = positives
            values["negative_weights"] = upload(whole_weight * (classes != positive_class), np.int64)
        else:
            values["negative_weights"] = cupy.empty(part.n_rows, np.int64)
            values["max_scores"] = cupy.empty(part.n_rows, np.float64)
            values["denominators"] = cupy.empty(part.n_rows, np.float64)
            # The probabilities are done with once they are sorted, so they need no buffer of their own.
            values["values"] = values["probabilities"] = values["terms"]

    def measure(self, sums: Records) -> None:
        part = self.part
        if self.values_by_label:
            for index, own_values in enumerate(self.values_by_label):
                part.values |= own_values
                self.measure_class(1, sums.part(slice(index, index + 1)))
            return
        if part.n_outputs > 1:
            part.launch(self.kernels["sum_exponentials"], part.n_rows)
        for index, positive_class in enumerate(self.positives):
            if part.n_outputs > 1:
                part.launch(self.kernels["single_out_class"], part.n_rows, positive_class=positive_class)
            self.measure_class(positive_class, sums.part(slice(index, index + 1)))

    def measure_class(self, positive_class: int, own_sum: Records) -> None:
        part = self.part
        # A single score speaks against the first class.
        self.sorter.sort(is_falling=part.n_outputs == 1 and positive_class == 0)
        self.sorter.sum_in_order(part.values["negative_weights"])
        self.list_terms(positive_class, own_sum)
        part.sum_terms(own_sum, 1, part.n_rows)

    def list_terms(self, positive_class: int, own_sum: Records) -> None:
        self.part.launch(self.kernels["list_area_terms"], self.part.n_rows, positive_class=positive_class, sums=own_sum)


class Precisions(Areas):
    """The same for the area under the curve of precision against recall."""

    def __init__(self, part: Part, classes: HostArray, whole_weight: HostArray, positives: list[int]) -> None:
        super().__init__(part, classes, whole_weight, positives)
        self.kernel = load_kernels("precisions")["list_precision_terms"]
        part.values["all_span_sums"] = cupy.empty_like(part.values["span_sums"])
        part.values["all_place_sums"] = cupy.empty_like(part.values["place_sums"])

    def list_terms(self, positive_class: int, own_sum: Records) -> None:
        values = self.part.values
        buffers = {"span_sums": values["all_span_sums"], "place_sums": values["all_place_sums"]}
        self.sorter.sum_in_order(values["whole_weights"], **buffers)
        self.part.launch(self.kernel, self.part.n_rows, sums=own_sum)


class Concordance:
    """The half wins and the pairs of each bit of the exit ranks."""

    def __init__(self, part: Part, tables: ExitTables) -> None:
        self.part = part
        self.sorter = Sorter(part, tables.exit_rank, tables.row_of_place)
        self.n_bits = int(tables.exit_rank[-1]).bit_length()
        place_of_row = np.argsort(tables.row_of_place)
        part.values["event_weights"] = upload(tables.event_weight[place_of_row], np.float64)
        part.values["whole_weights"] = upload(tables.whole_weight[place_of_row], np.int64)
        part.values["terms"] = cupy.empty((2, part.n_rows), np.float64)

    def measure(self, sums: Records) -> None:
        part = self.part
        self.sorter.sort()
        for bit in range(self.n_bits):
            own_sums = sums.part(slice(2 * bit, 2 * bit + 2))
            self.sorter.sum_in_order(part.values["whole_weights"])
            part.launch(self.sorter.kernels["compare_halves"], part.n_rows, bit=bit, sums=own_sums)
            self.sorter.take_merged()
            part.sum_terms(own_sums, 2, part.n_rows)
