"""How functions reach Numba: without the GIL, reference counts or exceptions, and cached on disk.

Without reference counts, compiled code can neither allocate an array nor return one, so its callers give it all the
room that it needs. A `kernel` is called from Python, a `helper` from compiled code, and an operation of a fit
(see `state.py`) by its address.

Two habits recur in compiled code. Numba tests every signed index for being negative, so hot loops index with unsigned
numbers, or with the counter of a `range` over a slice. And a jump that depends on a row's data is often mispredicted,
so hot loops compute with the outcome of a comparison where plain code would have an `if`.
"""

import hashlib
from collections.abc import Callable
from importlib import resources
from typing import Any, TypeVar, cast

import numpy as np
from numba import njit, types
from numba.core.ccallback import CFunc

from gpuboost import exact, kernels
from gpuboost.exact import hashing
from gpuboost.kernels import best_first, binned, cells, protocol, records, split_rules, tree_builder
from gpuboost.kernels.cpu.cache import MachineCodeCache, digest_of
from gpuboost.kernels.cpu.linking import register_helper
from gpuboost.kernels.interrupts import holding_signals

Function = TypeVar("Function", bound=Callable[..., Any])

# In Numba `int(x)` keeps a narrow or unsigned type, so these two stand for it. Mixing their results gives a float.
widen = cast(Callable[[Any], int], np.int64)
unsigned = cast(Callable[[Any], int], np.uint64)

OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False}

# Compiled code holds functions, constants and record layouts from this package, from `exact`, and from these modules.
SHARED_MODULES = (best_first, binned, cells, protocol, records, split_rules, tree_builder)


def digest_sources() -> str | None:
    """A hash of every file that compiled code draws on, or None in a frozen application, which has no sources."""
    kernels_folder = resources.files(kernels)
    shared_files = [kernels_folder / f"{module.__name__.rpartition('.')[2]}.py" for module in SHARED_MODULES]
    if not all(file.is_file() for file in shared_files):
        return None
    package_files = [*(kernels_folder / "cpu").iterdir(), *resources.files(exact).iterdir()]
    package_files.append(kernels_folder / "llvm" / "steps.py")
    sources = [file.read_bytes() for file in shared_files + package_files if file.name.endswith(".py")]
    return digest_of(sorted(hashlib.sha256(source).hexdigest() for source in sources))


SOURCE_DIGEST = digest_sources()


def check_digest_covers(function: Callable[..., Any]) -> None:
    """Refuse a function whose changes would leave stale machine code in the cache."""
    module = function.__module__
    is_in_covered_package = module.rpartition(".")[0] in (__package__, exact.__name__)
    is_shared = any(module == shared.__name__ for shared in SHARED_MODULES)
    if not (is_in_covered_package or is_shared):
        raise ValueError(f"Add {module} to SHARED_MODULES before compiling its function {function.__name__}.")


def cache_for(function: Callable[..., Any], options: dict[str, Any]) -> MachineCodeCache:
    """The function's cache. This also renames the function, so call it before Numba sees that."""
    check_digest_covers(function)
    constants = [cell.cell_contents for cell in function.__closure__ or ()]
    place = (function.__module__, function.__name__, function.__code__.co_firstlineno)
    digest = digest_of(SOURCE_DIGEST, place, constants, options)
    # LLVM finds machine code by name. Numba tells closures apart by a counter, which two processes may give alike.
    function.__qualname__ = f"{function.__name__}_{digest}"
    return MachineCodeCache(function.__name__, None if SOURCE_DIGEST is None else digest)


def compile_on_first_use(function: Function, options: dict[str, Any]) -> Function:
    cache = cache_for(function, options)
    dispatcher = njit(**options)(function)
    dispatcher._cache = cache
    dispatcher.compile = holding_signals()(dispatcher.compile)  # Numba calls this for each new set of argument types.
    return cast(Function, dispatcher)


def compile_callback(function: Callable[..., None], argument_types: tuple[types.Type, ...]) -> Any:
    """Compile a function now, as Numba's `cfunc` does, so that compiled code can call it by its address."""
    cache = cache_for(function, OPTIONS)
    with holding_signals():
        callback: Any = CFunc(function, (argument_types, types.void), locals={}, options=dict(OPTIONS))
        callback._cache = cache
        callback.compile()
    return callback


def kernel(function: Function) -> Function:
    """Mark a function that Python calls. It compiles on first use."""
    return compile_on_first_use(function, OPTIONS)


def allocating_kernel(function: Function) -> Function:
    """Mark a kernel that makes arrays of its own, and so needs reference counts."""
    return compile_on_first_use(function, OPTIONS | {"_nrt": True})


def helper(function: Function, always_inline: bool = False) -> Function:
    """Let compiled code call a function. Called from Python, it stays plain Python."""
    check_digest_covers(function)
    register_helper(function, OPTIONS | {"forceinline": always_inline})
    return function


def hot_helper(function: Function) -> Function:
    """Mark a helper that runs for each row or bin, so that LLVM inlines it whatever its size."""
    return helper(function, always_inline=True)


def macro(function: Function) -> Function:
    """Mark a function whose text Numba pastes into its caller, so that a constant argument stays a constant.

    Unlike a helper, it may also return a slice of an array.
    """
    check_digest_covers(function)
    return cast(Function, njit(inline="always", **OPTIONS)(function))


# The portable kernels use these functions too, so their modules cannot import Numba to mark them.
SHARED_HELPERS: tuple[Callable[..., Any], ...] = (
    hashing.mix,
    hashing.combine,
    hashing.derive_key,
    hashing.swap_or_not,
    hashing.shuffle,
    hashing.unshuffle,
    hashing.unshuffle_range,
    best_first.precedes,
    best_first.link_weaker_ancestor,
    best_first.pops_before,
    best_first.push,
    best_first.replace_top,
    split_rules.newton_step,
    split_rules.clip_step,
    split_rules.leaf_step,
    split_rules.bound_children,
    split_rules.draw_cut,
    split_rules.draw_threshold,
    split_rules.children_are_large_enough,
    split_rules.loss_reduction,
    split_rules.split_gain,
    split_rules.tie_rank,
    split_rules.is_better_split,
    split_rules.centre_threshold,
    split_rules.groups_are_large_enough,
    split_rules.category_penalty,
    split_rules.missing_goes_left,
    tree_builder.log_row,
    tree_builder.current_output,
    tree_builder.draw_number,
    tree_builder.is_free_output,
    tree_builder.current_round,
    tree_builder.logged_round,
    tree_builder.may_plant,
    tree_builder.sibling,
    tree_builder.start_node,
    tree_builder.estimate_noise,
    tree_builder.draw_depth,
    tree_builder.plant_root,
    tree_builder.widen_draws,
    tree_builder.accept_split,
    tree_builder.enqueue,
    tree_builder.pick_newest_nodes,
    tree_builder.has_waiting_node,
    tree_builder.pick_best_nodes,
    tree_builder.spends_last_leaf,
    tree_builder.can_split,
    tree_builder.expand,
    tree_builder.list_tasks,
    tree_builder.prune,
    tree_builder.choose_splits,
    tree_builder.settle_values,
    tree_builder.close_trees,
)
SHARED_HOT_HELPERS: tuple[Callable[..., Any], ...] = (
    split_rules.may_interact,
    split_rules.is_within_draw,
    split_rules.has_random_splits,
    split_rules.first_in_ties,
    split_rules.split_score,
    split_rules.category_order_key,
    split_rules.bin_goes_left,
    split_rules.value_goes_left,
    tree_builder.monotone_direction,
)
for _function in SHARED_HELPERS:
    helper(_function)
for _function in SHARED_HOT_HELPERS:
    hot_helper(_function)
