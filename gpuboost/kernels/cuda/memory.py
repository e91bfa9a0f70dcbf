"""Whether a fit has room on its GPU, where its bins go if it has not, and what to say when memory runs out."""

import math
import traceback
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from weakref import WeakKeyDictionary

import cupy
import numpy as np

from gpuboost.array_types import Array, HostArray
from gpuboost.kernels.binned import BinLayout
from gpuboost.kernels.blocks import Matrix, divide_rounding_up
from gpuboost.kernels.cuda import is_out_of_memory
from gpuboost.kernels.cuda.declarations import TILE
from gpuboost.kernels.protocol import FEWEST_SLOTS, Limits
from gpuboost.kernels.records import N_BINS

MEBIBYTE = 2**20
# Rough sizes of a workspace's buffers.
BYTES_PER_ROW = 12  # the target and the weight
BYTES_PER_ROW_AND_OUTPUT = 16  # the score, the gradient and the hessian
BYTES_PER_ROW_AND_TREE_SLOT = 6  # the node's number, and the row's place in a list
BYTES_PER_ENTRY = 8  # its bin, and its target in a histogram
BYTES_PER_ROW_WITH_ENTRIES = 8  # where those begin
BYTES_PER_CELL = 3 * 8
HISTOGRAMS_PER_TREE_SLOT = 64


def count_pack_bytes(n_packs: int) -> int:
    """For one row. Its packs are kept once by column, and once by row in whole tiles."""
    return n_packs + divide_rounding_up(n_packs, TILE) * TILE


def estimate_bin_bytes(layout: BinLayout, n_packs: int) -> float:
    """For one row."""
    n_entries = math.fsum(layout.rare_shares[layout.is_sparse])
    return count_pack_bytes(n_packs) + BYTES_PER_ENTRY * n_entries


def estimate_pool_bytes(n_folds: int, n_tree_slots: int, n_cells: int, limits: Limits) -> int:
    """The histograms of all folds. They share the pool's bytes, but each keeps a few histograms in any case."""
    histogram_bytes = n_cells * BYTES_PER_CELL
    share_of_fold = max(limits.pool_bytes // n_folds, FEWEST_SLOTS * histogram_bytes)
    useful_bytes = HISTOGRAMS_PER_TREE_SLOT * n_tree_slots * histogram_bytes
    return n_folds * min(useful_bytes, share_of_fold, limits.pool_bytes)


def estimate_workspace_bytes(row_counts: Sequence[int], n_outputs: int, n_cells: int, limits: Limits) -> int:
    """What problems with these rows need beside their bins, if a histogram has so many cells."""
    n_tree_slots = min(n_outputs, limits.tree_slots)
    row_bytes = BYTES_PER_ROW + BYTES_PER_ROW_AND_OUTPUT * n_outputs + BYTES_PER_ROW_AND_TREE_SLOT * n_tree_slots
    return sum(row_counts) * row_bytes + estimate_pool_bytes(len(row_counts), n_tree_slots, n_cells, limits)


def give_back_cached_memory() -> None:
    """Return the free blocks of CuPy's default pool to the driver. Any other allocator is the caller's to manage."""
    cupy.get_default_memory_pool().free_all_blocks()


def can_allocate(n_bytes: int) -> bool:
    """Ask the allocator itself, since a pool such as RMM's holds memory that the driver counts as taken."""
    try:
        cupy.cuda.alloc(n_bytes)
    except Exception:  # Each allocator has its own error. Any other fault comes again with the next allocation.
        return False
    finally:
        give_back_cached_memory()  # One large block would not be free to go back once parts of it are in use.
    return True


def pin(n_bytes: int, *, is_pooled: bool) -> cupy.cuda.PinnedMemoryPointer:
    """Pinned host memory. CuPy's pool rounds a size up to a power of two and keeps it, which suits small buffers."""
    try:
        if is_pooled:
            return cupy.cuda.alloc_pinned_memory(n_bytes)
        memory = cupy.cuda.PinnedMemory(n_bytes, cupy.cuda.runtime.hostAllocPortable)
        return cupy.cuda.PinnedMemoryPointer(memory, 0)
    except cupy.cuda.runtime.CUDARuntimeError as error:
        if not is_out_of_memory(error):
            raise
    raise MemoryError(
        f"The host cannot pin {n_bytes / MEBIBYTE:,.1f} MiB of its memory for the GPU to read. Free the host's "
        "memory, use fewer rows or columns, or set device='cpu' for the same result."
    )


def pinned_buffer(shape: tuple[int, ...], dtype: str) -> HostArray:
    """A NumPy array that the GPU can copy from while the host goes on."""
    n_cells = math.prod(shape)
    memory = pin(n_cells * np.dtype(dtype).itemsize, is_pooled=True)
    return np.frombuffer(memory, dtype, n_cells).reshape(shape)


def host_memory(n_bytes: int) -> Array:
    """Bytes of pinned host memory as a CuPy array. Kernels reach it over the bus, at the host's own address."""
    pinned = pin(n_bytes, is_pooled=False)
    memory = cupy.cuda.UnownedMemory(pinned.ptr, n_bytes, pinned, cupy.cuda.Device().id)
    return cupy.ndarray((n_bytes,), np.uint8, cupy.cuda.MemoryPointer(memory, 0))


class FitMemory:
    """The memory of one fit, or of the folds of one cross-validation."""

    def __init__(self, device: str) -> None:
        self.device = device
        self.needed_bytes = 0
        self.bins_on_host = False
        self.unplaced: tuple[Sequence[int], int] | None = None  # the arguments of `reserve`, until `place_bins`
        # The bytes of each copy of features that will be dropped once it is binned, and so before any training.
        self.passing_bytes: WeakKeyDictionary[Matrix, int] = WeakKeyDictionary()

    def reserve(self, row_counts: Sequence[int], n_outputs: int) -> None:
        """Announce problems with these numbers of rows, which are held at the same time."""
        self.unplaced = (row_counts, n_outputs)

    def estimate_announced_bytes(self, n_features: int, limits: Limits) -> int:
        """What the announced problems need if every feature has a pack of its own. This needs no edges."""
        if self.unplaced is None:
            return 0
        row_counts, n_outputs = self.unplaced
        bin_bytes = sum(row_counts) * count_pack_bytes(n_features)
        return bin_bytes + estimate_workspace_bytes(row_counts, n_outputs, n_features * N_BINS, limits)

    def place_bins(self, layout: BinLayout, n_packs: int, limits: Limits) -> None:
        """Decide where the bins of all announced problems go. The first one's layout stands for the others'."""
        if self.unplaced is None:
            return
        row_counts, n_outputs = self.unplaced
        self.unplaced = None
        n_rows = sum(row_counts)
        bin_bytes = math.ceil(n_rows * estimate_bin_bytes(layout, n_packs))
        n_cells = int(np.where(layout.is_sparse, layout.n_value_bins - 1, layout.n_value_bins + 1).sum())
        other_bytes = estimate_workspace_bytes(row_counts, n_outputs, n_cells, limits)
        if layout.is_sparse.any():
            other_bytes += n_rows * BYTES_PER_ROW_WITH_ENTRIES

        self.bins_on_host = not self.will_have_room(bin_bytes + other_bytes) and self.will_have_room(other_bytes)
        self.needed_bytes = other_bytes if self.bins_on_host else bin_bytes + other_bytes
        if self.bins_on_host:
            warnings.warn(
                f"The bins ({bin_bytes / MEBIBYTE:,.0f} MiB) do not fit on {self.device}, so its kernels read them "
                "from host memory. That is slower, and gives the same model.",
                RuntimeWarning,
                stacklevel=2,
            )
        else:
            # The estimate may be too high, so only this certain part is allowed to end the fit before it begins.
            cupy.cuda.alloc(self.beyond_passing_copies(n_rows * n_packs))

    def beyond_passing_copies(self, n_bytes: int) -> int:
        return max(n_bytes - sum(self.passing_bytes.values()), 0)

    def will_have_room(self, n_bytes: int) -> bool:
        return can_allocate(self.beyond_passing_copies(n_bytes))

    def allocate_bins(self, length: int, dtype: type) -> Array:
        if self.bins_on_host and length > 0:
            return host_memory(length * np.dtype(dtype).itemsize).view(dtype)
        return cupy.empty(length, dtype)

    @contextmanager
    def managed(self) -> Iterator[None]:
        """Explain a lack of memory, and give the memory back at the end."""
        try:
            yield
        except BaseException as error:
            is_device_full = is_out_of_memory(error)
            if is_device_full or isinstance(error, KeyboardInterrupt | MemoryError):
                traceback.clear_frames(error.__traceback__)  # A notebook keeps the frames, and so the buffers.
            if is_device_full:
                raise MemoryError(self.explain_shortage(error)) from None
            raise
        finally:
            give_back_cached_memory()

    def explain_shortage(self, error: BaseException) -> str:
        need = f" The fit needs about {self.needed_bytes / MEBIBYTE:,.0f} MiB beside its input."
        cause = str(error).rstrip(".")
        return (
            f"{self.device} ran out of memory.{need if self.needed_bytes else ''} {cause}. Free the GPU's memory, pass "
            "the data from the host, use fewer rows or columns or a lower max_features_per_tree, or set device='cpu' "
            "for the same model."
        )
