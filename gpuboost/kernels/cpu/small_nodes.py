"""The search of a small node's dense features, straight from its rows.

Clearing, subtracting and scanning a histogram cost the same however few rows it has, and most nodes of a deep tree have
only a handful. So the children of a node with at most `State.small_count` rows get no dense histogram. Each feature
that such a child may use is summed when it is searched, and only its occupied bins are visited. The sums, and so the
splits, are those that a histogram would give.
"""

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.exact.hashing import unshuffle_range
from gpuboost.kernels.binned import NOT_DENSE
from gpuboost.kernels.cpu.chunks import CHUNK_ROWS, Place, list_chunk, pack_addend, read_cell_format, with_words
from gpuboost.kernels.cpu.compiler import helper, hot_helper, unsigned, widen
from gpuboost.kernels.cpu.intrinsics import add_two_words, lowest_bit, prefetch
from gpuboost.kernels.cpu.sampling import find_drawn_feature
from gpuboost.kernels.cpu.scans import (
    FeatureBins,
    append_bin,
    bins_at,
    may_use,
    read_rules,
    replace_best,
    scan_feature,
    unconstrained,
)
from gpuboost.kernels.cpu.sparse_histogram import WORD_BITS, take_cell
from gpuboost.kernels.cpu.state import State
from gpuboost.kernels.records import MISSING_BIN, Settings, Split
from gpuboost.kernels.split_rules import (
    SplitRules,
    Sums,
    centre_threshold,
    has_random_splits,
    is_better_split,
    may_interact,
    missing_goes_left,
    split_score,
)
from gpuboost.kernels.tree_builder import current_output, log_row

FEATURES_PER_PART = 32  # A thread takes so many of a small node's features at a time.

# What the two ways take for one feature and a pair of siblings, in units of about half a nanosecond.
KEEPING_COST = 2  # for each bin: flushing it and subtracting it
SCANNING_COST = 6  # for each bin, if the nodes may use the feature
ROW_COST = 10  # for each row, without a histogram
LISTING_COST = 60  # whatever the rows, without a histogram


def choose_small_count(radixes: HostArray, settings: Settings) -> int:
    """The most rows of a node whose children are searched sooner without histograms."""
    if len(radixes) == 0:
        return 0
    used_share = settings.node_features / settings.tree_features
    histogram_cost = radixes.mean() * (KEEPING_COST + SCANNING_COST * used_share)
    return int(np.clip((histogram_cost / used_share - LISTING_COST) / ROW_COST, 0, CHUNK_ROWS))


@helper
def gather_rows(state: State, thread: int, node: int) -> int:
    """Fill `chunk_rows` with a node's distinct rows, and `chunk_addends` with what all draws of each add. Count them.

    The count is 0 if all draws add the same and nothing is penalised, since every split then scores exactly 0.
    """
    settings = state.settings[0]
    count = state.nodes[log_row(state), node].count
    list_chunk(state, thread, node, Place(0, 0), count)
    rows = state.chunk_rows[thread]
    addends = state.chunk_addends[thread]
    derivatives = state.derivatives[current_output(state)]
    form = with_words(read_cell_format(state), 2)
    first_addend = pack_addend(form, derivatives, widen(rows[0]))
    are_alike = True
    previous_row = -1
    n_rows = 0
    for index in range(count):
        row = widen(rows[index])
        prefetch(state.by_tile[0], row * state.by_tile.shape[2])
        addend = pack_addend(form, derivatives, row)
        are_alike &= (addend[0] == first_addend[0]) & (addend[1] == first_addend[1])
        # The draws of one row stand together.
        is_repeat = row == previous_row
        place = unsigned(n_rows - is_repeat)
        rows[place] = row
        addends[place, 0] = addends[place, 0] * is_repeat + addend[0]
        addends[place, 1] = addends[place, 1] * is_repeat + addend[1]
        n_rows += not is_repeat
        previous_row = row
    is_unpenalised = settings.l2 == 0 and not settings.constrained
    return 0 if are_alike and is_unpenalised else n_rows


@hot_helper
def sum_feature(state: State, thread: int, position: int, n_rows: int) -> int:
    """Add the gathered rows to the thread's cell for each code of a dense feature, and note the codes that they have.

    The result has a bit for each word of `occupied_bins` that is not zero.
    """
    rows = state.chunk_rows[thread]
    addends = state.chunk_addends[thread]
    words = state.cells[thread]
    occupied = state.occupied_bins[thread]
    codes = state.byte_codes[position]
    tile, offset = divmod(np.uint32(state.packs[position]), np.uint32(state.by_tile.shape[2]))
    tile_bytes = state.by_tile[tile]
    occupied_words = 0
    for index in range(n_rows):
        code = widen(codes[tile_bytes[rows[index], offset]])
        add_two_words(words, 2 * code, addends[index, 0], addends[index, 1])
        occupied[code // WORD_BITS] |= unsigned(1 << code % WORD_BITS)
        occupied_words |= 1 << code // WORD_BITS
    return occupied_words


@hot_helper
def is_occupied(occupied: HostArray, code: int) -> bool:
    word = occupied[code // WORD_BITS]
    return bool(word & unsigned(1 << code % WORD_BITS))


@hot_helper
def take_lowest_code(occupied: HostArray, occupied_words: int) -> tuple[int, int]:
    """Clear the lowest bit of `occupied`, and return its code and the words that still have any.

    A loop over the words around a loop over their bits would mispredict the end of each word.
    """
    word = lowest_bit(unsigned(occupied_words))
    bits = occupied[unsigned(word)]
    other_bits = bits & (bits - unsigned(1))
    occupied[unsigned(word)] = other_bits
    code = word * WORD_BITS + lowest_bit(bits)
    emptied_word = widen(other_bits == 0) << word
    return code, occupied_words ^ emptied_word


@hot_helper
def take_bin(state: State, thread: int, code: int) -> Sums:
    """Read the thread's cell for a code, and clear it."""
    sums = take_cell(with_words(read_cell_format(state), 2), state.cells[thread], code)
    return Sums(sums.n_rows, sums.gradient, sums.n_rows if state.settings[0].constant_hessian else sums.hessian)


@helper
def list_bins(state: State, thread: int, feature: int, occupied_words: int) -> FeatureBins:
    """Take the summed bins out of the thread's cells, in the form that `scans.py` reads."""
    n_places = 0
    code = 0
    while occupied_words:
        code, occupied_words = take_lowest_code(state.occupied_bins[thread], occupied_words)
        append_bin(state, thread, n_places, code, take_bin(state, thread, code))
        n_places += 1
    if code != MISSING_BIN:
        append_bin(state, thread, n_places, MISSING_BIN, Sums(0, 0, 0))
        n_places += 1
    return bins_at(state, feature, state.feature_codes[thread], state.feature_sums[thread], 0, n_places)


@hot_helper
def search_plain_thresholds(
    state: State, thread: int, feature: int, occupied_words: int, total: Sums, rules: SplitRules, best: Split
) -> None:
    """`search_thresholds` for a feature without missing values, in one pass that takes the bins out of the cells."""
    left = Sums(0, 0, 0)
    awaits_centring = False
    while occupied_words:
        code, occupied_words = take_lowest_code(state.occupied_bins[thread], occupied_words)
        if awaits_centring:
            best.bin = centre_threshold(best.bin, code)
            awaits_centring = False
        sums = take_bin(state, thread, code)
        left = Sums(left.n_rows + sums.n_rows, left.gradient + sums.gradient, left.hessian + sums.hessian)
        score = split_score(left, total, rules, best.split_score, parts_off_missing=False)
        if score > 0 and is_better_split(score, feature, code, best, rules.first_feature):
            replace_best(best, score, feature, left)
            best.bin = code
            best.missing_left = missing_goes_left(left.n_rows, total.n_rows)
            best.categorical = False
            awaits_centring = rules.centres_thresholds


@helper
def count_places(state: State, node: int) -> int:
    """How far a node's draw of features goes."""
    return state.settings[0].node_features + state.nodes[log_row(state), node].n_passed_over


@helper
def list_from_round(state: State, node: int, first: int, usable: HostArray) -> int:
    """Ask of each of the round's dense features in the part whether the node may use it."""
    n_usable = 0
    for position in state.drawn_dense[first : min(first + FEATURES_PER_PART, state.n_drawn_dense[0])]:
        usable[n_usable] = position
        n_usable += may_use(state, node, state.dense_features[position])
    return n_usable


@helper
def list_from_draw(state: State, node: int, first: int, usable: HostArray) -> int:
    """Make that part of the node's own draw, and keep the dense features that it may interact with."""
    settings = state.settings[0]
    nodes = state.nodes[log_row(state)]
    splits = state.splits[log_row(state)]
    # The draw shares its room with the result, which never overtakes it.
    drawn = usable[: min(count_places(state, node) - first, FEATURES_PER_PART)]
    unshuffle_range(nodes[node].path_hash, first, settings.tree_features, drawn)
    n_usable = 0
    for draw_position in drawn:
        feature = find_drawn_feature(state, draw_position)
        usable[n_usable] = state.dense_positions[feature]
        is_dense = state.dense_positions[feature] != NOT_DENSE
        n_usable += is_dense and may_interact(settings, nodes, splits, state.interaction_sets, node, feature)
    return n_usable


@helper
def list_usable_features(state: State, thread: int, node: int, part: int) -> int:
    """Fill `usable_dense` with one part of the dense features that a node may use, and count them.

    The parts are cut from the round's dense features or from the node's draw, whichever is shorter.
    """
    first = part * FEATURES_PER_PART
    if state.n_drawn_dense[0] <= count_places(state, node):
        return list_from_round(state, node, first, state.usable_dense[thread])
    return list_from_draw(state, node, first, state.usable_dense[thread])


@helper
def count_parts(state: State, node: int) -> int:
    """The parts that a small node's features are cut into."""
    n_features = min(count_places(state, node), state.n_drawn_dense[0])
    return max((n_features + FEATURES_PER_PART - 1) // FEATURES_PER_PART, 1)


@helper
def search_part(state: State, thread: int, node: int, total: Sums, part: int) -> None:
    """Improve the candidate of this number with a part of a small node's features."""
    n_rows = gather_rows(state, thread, node)
    if n_rows < 2:
        return
    record = state.nodes[log_row(state), node]
    best = state.candidates[node - state.tree_state[0].first_new, part]
    rules = read_rules(state, record, 0)
    is_plain = not (rules.constrained or has_random_splits(state.settings[0], record))
    n_usable = list_usable_features(state, thread, node, part)
    for position in state.usable_dense[thread, :n_usable]:
        feature = state.dense_features[position]
        occupied_words = sum_feature(state, thread, position, n_rows)
        has_missing = is_occupied(state.occupied_bins[thread], MISSING_BIN)
        if is_plain and not has_missing and not state.categorical[feature]:
            search_plain_thresholds(state, thread, feature, occupied_words, total, unconstrained(rules), best)
        else:
            scan_feature(state, thread, record, list_bins(state, thread, feature, occupied_words), total, best)
