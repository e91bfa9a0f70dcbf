"""The machine code of a round's kernels: the instructions of its two busiest loops, spills, and compare-and-swap loops.

NVRTC compiles it, and nvdisasm from NVIDIA's wheel reads it.
"""

import re
import shutil
import subprocess
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
from cuda.pathfinder import find_nvidia_binary_utility
from cupy_backends.cuda.libs import nvrtc

from benchmarks.counts import Count
from gpuboost.engine.following import READINGS_PER_GROWTH, trace_reading
from gpuboost.exact.functions import exp
from gpuboost.exact.program import trace
from gpuboost.kernels.cuda.declarations import ROWS_PER_THREAD, TILE
from gpuboost.kernels.cuda.source import OPTIONS, Definition, assemble
from gpuboost.kernels.cuda.workspace import EMPTY_PROGRAM
from gpuboost.kernels.formulas import trace_formula
from gpuboost.losses.base import ROW
from gpuboost.losses.classification import Logistic
from gpuboost.losses.ranking import PAIR_PROGRAM
from gpuboost.losses.regression import Quantile
from gpuboost.losses.survival import FORMULAS

HOPPER = 90
ARCHITECTURES = (75, 80, 86, 89, 90, 100, 120)
CELLS_PER_TURN = 16  # of the histogram loop
MOST_HISTOGRAM_INSTRUCTIONS = 200
MOST_ROUTING_INSTRUCTIONS = 90

Variant = Mapping[str, Definition]

HISTOGRAM: Variant = {"CHANNELS": 3, "SPAN": TILE}
DENSE_DESCENT: Variant = {"NodeId": np.dtype(np.uint16), "HAS_ENTRIES": False}
SPARSE_DESCENT: Variant = {"NodeId": np.dtype(np.uint32), "HAS_ENTRIES": True}
LOGISTIC: Variant = {
    "N_METRICS": 1,
    "WEIGHTED": False,
    "COUPLED": False,
    "evaluate": trace([*Logistic().row_derivatives(ROW), Logistic().row_value(ROW)]),
    "couple": EMPTY_PROGRAM,
}
# The files whose kernels run in every round, with their variants.
HOT_FILES: list[tuple[str, Variant]] = [
    *(("histogram", {"CHANNELS": channels, "SPAN": span}) for channels in (2, 3) for span in (TILE // 2, TILE)),
    *((file, descent) for file in ("routing", "refit") for descent in (DENSE_DESCENT, SPARSE_DESCENT)),
    *(("gradients", {**LOGISTIC, **descent}) for descent in (DENSE_DESCENT, SPARSE_DESCENT)),
    *(("search", {"CHANNELS": channels, "CONSTRAINED": False}) for channels in (2, 3)),
    *((file, {"CHANNELS": 3, "CONSTRAINED": True}) for file in ("search", "subsets")),
    ("entry_histogram", {"CHANNELS": 3}),
    ("sampling", {}),
    ("node_features", {}),
    ("tree_builder", {}),
    ("sorting", {}),
    ("pairs", {"evaluate": PAIR_PROGRAM}),
    ("areas", {"exponential": trace_formula(exp)}),
    ("hazards", FORMULAS),
    ("following", {"follow": trace_reading(Quantile(0.9)), "READINGS_PER_GROWTH": READINGS_PER_GROWTH}),
]

SECTION = re.compile(r"\.text\.(\w+):")
LABEL = re.compile(r"(\.L_x_\d+):")
INSTRUCTION = re.compile(r"\s*/\*[0-9a-f]+\*/\s*(.*?)\s*;")
BRANCH = re.compile(r"\bBRA\b.*(\.L_x_\d+)")
SHARED_ATOMIC = "ATOMS"
SWAP_LOOP = re.compile(r"\bATOM\w*(?:\.E)?\.CAST\b")  # what ptxas makes of an atomic that the card does not have


class Compiled(NamedTuple):
    ptx: str
    cubin: bytes
    spilled_bytes: list[int]  # of each function's stores, and of its loads


def compile_source(source: str, architecture: int, options: tuple[str, ...] = OPTIONS) -> Compiled:
    """Subnormals are flushed to zero, because CuPy always asks for that."""
    program = nvrtc.createProgram(source, "kernels.cu", [], [])
    try:
        nvrtc.compileProgram(program, [*options, "-ftz=true", f"-arch=sm_{architecture}", "--ptxas-options=-v"])
        spilled_bytes = [int(number) for number in re.findall(r"(\d+) bytes spill", nvrtc.getProgramLog(program))]
        cubin = nvrtc.getCUBIN(program) + b"\0"  # CuPy drops the last byte, as if it ended a string.
        return Compiled(nvrtc.getPTX(program).decode(), cubin, spilled_bytes)
    except nvrtc.NVRTCError as error:
        error.add_note(nvrtc.getProgramLog(program))
        raise
    finally:
        nvrtc.destroyProgram(program)


def find_disassembler() -> str | None:
    return find_nvidia_binary_utility("nvdisasm") or shutil.which("nvdisasm")


def disassemble(compiled: Compiled) -> str:
    disassembler = find_disassembler()
    if disassembler is None:
        raise FileNotFoundError("nvdisasm is missing. gpuboost's `test` extra installs it.")
    with TemporaryDirectory() as folder:
        path = Path(folder, "kernels.cubin")
        path.write_bytes(compiled.cubin)
        return subprocess.run([disassembler, "-c", path], capture_output=True, text=True, check=True).stdout


class Listing(NamedTuple):
    """One kernel's machine code."""

    instructions: list[str]
    branches: dict[int, int]  # from a branch's place among the instructions to that of its target

    def count_shared_atomics(self, places: range) -> int:
        return sum(SHARED_ATOMIC in self.instructions[place] for place in places)

    def find_loop(self, n_shared_atomics: int) -> range:
        """The shortest loop that has so many."""
        loops = [range(target, place + 1) for place, target in self.branches.items() if target <= place]
        return min((loop for loop in loops if self.count_shared_atomics(loop) == n_shared_atomics), key=len)

    def count_usual_path(self, loop: range) -> int:
        """The instructions of a turn that takes each branch forward, unless that would skip a shared atomic."""
        n_instructions = 0
        place = loop.start
        while place < loop.stop:
            n_instructions += 1
            target = self.branches.get(place, place)
            skips = place < target < loop.stop and self.count_shared_atomics(range(place, target)) == 0
            place = target if skips else place + 1
        return n_instructions


def read_listing(text: str, kernel: str) -> Listing:
    instructions: list[str] = []
    labels = {}
    section = None
    for line in text.splitlines():
        if match := SECTION.match(line):
            section = match[1]
        elif section == kernel and (match := LABEL.match(line)):
            labels[match[1]] = len(instructions)
        elif section == kernel and (match := INSTRUCTION.match(line)):
            instructions.append(match[1])
    matches = enumerate(map(BRANCH.search, instructions))
    return Listing(instructions, {place: labels[match[1]] for place, match in matches if match})


def list_for_hopper(file: str, variant: Variant, kernel: str) -> Listing:
    return read_listing(disassemble(compile_source(assemble(file, variant), HOPPER)), kernel)


def count_histogram_instructions() -> int:
    """For 16 cells of three channels, of which none overflows."""
    listing = list_for_hopper("histogram", HISTOGRAM, "build_histograms")
    return listing.count_usual_path(listing.find_loop(3 * CELLS_PER_TURN))


def count_routing_instructions() -> float:
    """For a row of dense features. All of the loop counts, with what only categories and row sampling need."""
    listing = list_for_hopper("routing", DENSE_DESCENT, "route_rows")
    return len(listing.find_loop(ROWS_PER_THREAD)) / ROWS_PER_THREAD


def count_swap_loops(compiled: Compiled) -> int:
    return len(SWAP_LOOP.findall(disassemble(compiled)))


def count() -> Iterator[Count]:
    what = f"sm_{HOPPER} instructions of the histogram loop, for {CELLS_PER_TURN} cells"
    yield Count(what, count_histogram_instructions(), f"at most {MOST_HISTOGRAM_INSTRUCTIONS}")
    what = f"sm_{HOPPER} instructions of routing, for a row"
    yield Count(what, count_routing_instructions(), f"at most {MOST_ROUTING_INSTRUCTIONS}")

    sources = [assemble(file, variant) for file, variant in HOT_FILES]
    with ThreadPoolExecutor() as pool:
        modules = list(pool.map(lambda job: compile_source(*job), product(sources, ARCHITECTURES)))
        n_swap_loops = sum(pool.map(count_swap_loops, modules))
    oldest, *_, newest = ARCHITECTURES
    where = f"a round's kernels, on {len(ARCHITECTURES)} architectures from sm_{oldest} to sm_{newest}"
    yield Count(f"Bytes spilled in {where}", sum(sum(module.spilled_bytes) for module in modules), "0")
    yield Count(f"Compare-and-swap loops in {where}", n_swap_loops, "0")
