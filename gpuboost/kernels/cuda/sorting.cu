// Sorts and sums that a recorded cycle can hold, as they neither allocate nor wait. All do nothing within a round.
//
// The sort is a stable merge sort of each segment. A span is at most SPAN_PLACES places that one block takes: some
// whole segments, or a piece of a long one. Blocks sort the spans in shared memory, and long segments then take a
// launch for each doubling of their sorted runs.

// A span's keys with their rows, in shared memory.
struct Items {
  u64 keys[SPAN_PLACES];
  int rows[SPAN_PLACES];
};

// The part of a place's segment that lies in its span, counted from the span's start.
__device__ inline Range segment_in_span(const SortSpan& span, const int* segment_of_place, const int* segment_starts,
                                        int place) {
  if (segment_of_place == nullptr) return {0, span.stop - span.start};
  const int segment = segment_of_place[place];
  const int start = max(segment_starts[segment], span.start);
  const int stop = min(segment_starts[segment + 1], span.stop);
  return {start - span.start, stop - span.start};
}

// Gives each place the key of its row's value, and sorts the segments as far as they lie within spans.
//
// The grid has any number of blocks, of SPAN_THREADS threads. A block takes one span at a time.
extern "C" __global__ void __launch_bounds__(SPAN_THREADS) sort_spans(
    const LoopState* loop_state,
    const SortSpan* __restrict__ spans,
    int n_spans,
    const int* __restrict__ segment_of_place,  // [place], or null if there is one segment
    const int* __restrict__ segment_starts,    // each segment's first place, and then the number of places
    const int* __restrict__ first_rows,        // [place]: its row before sorting, or null if that is its own number
    const double* __restrict__ values,         // [row]
    bool is_falling,
    u64* __restrict__ keys,                    // [place]
    int* __restrict__ rows                     // [place]
) {
  constexpr int PLACES_PER_THREAD = SPAN_PLACES / SPAN_THREADS;
  __shared__ Items buffers[2];
  if (!loop_state->new_round) return;
  for (int number = blockIdx.x; number < n_spans; number += gridDim.x) {
    const SortSpan span = spans[number];
    const int length = span.stop - span.start;
    Range segments[PLACES_PER_THREAD];
#pragma unroll
    for (int turn = 0; turn < PLACES_PER_THREAD; ++turn) {
      const int index = turn * SPAN_THREADS + threadIdx.x;
      if (index >= length) continue;
      const int place = span.start + index;
      const int row = first_rows ? first_rows[place] : place;
      buffers[0].keys[index] = key_of(is_falling ? -values[row] : values[row]);
      buffers[0].rows[index] = row;
      segments[turn] = segment_in_span(span, segment_of_place, segment_starts, place);
    }
    __syncthreads();

    int side = 0;
    for (int run_length = 1; run_length < span.longest_piece; run_length *= 2) {
#pragma unroll
      for (int turn = 0; turn < PLACES_PER_THREAD; ++turn) {
        const int index = turn * SPAN_THREADS + threadIdx.x;
        if (index >= length) continue;
        const int start = index - ((index - segments[turn].start) & (2 * run_length - 1));
        const int middle = min(start + run_length, segments[turn].stop);
        const int stop = min(middle + run_length, segments[turn].stop);
        const int target = merged_place(buffers[side].keys, start, middle, stop, index);
        buffers[1 - side].keys[target] = buffers[side].keys[index];
        buffers[1 - side].rows[target] = buffers[side].rows[index];
      }
      side = 1 - side;
      __syncthreads();
    }

    for (int index = threadIdx.x; index < length; index += SPAN_THREADS) {
      keys[span.start + index] = buffers[side].keys[index];
      rows[span.start + index] = buffers[side].rows[index];
    }
    __syncthreads();
  }
}

// How many of the first `n_merged` keys come from the left run, when two neighbouring runs are merged.
__device__ inline int count_from_left(const u64* keys, int start, int middle, int stop, int n_merged) {
  int fewest = max(n_merged - (stop - middle), 0);
  int most = min(n_merged, middle - start);
  while (fewest < most) {
    const int count = fewest + (most - fewest) / 2;
    if (keys[start + count] <= keys[middle + (n_merged - count - 1)]) {
      fewest = count + 1;
    } else {
      most = count;
    }
  }
  return fewest;
}

// Merges each segment's sorted runs of `run_length` places in pairs, along Green, McColl and Bader's "merge path".
//
// The grid has any number of blocks, of SPAN_THREADS threads. A block fills one span at a time: it finds the pieces of
// the two runs that belong there, and merges those in shared memory.
extern "C" __global__ void __launch_bounds__(SPAN_THREADS) merge_runs(
    const LoopState* loop_state,
    const SortSpan* __restrict__ spans,
    int n_spans,
    i64 run_length,
    const u64* __restrict__ keys,   // [place]
    const int* __restrict__ rows,   // [place]
    u64* __restrict__ merged_keys,  // [place]
    int* __restrict__ merged_rows   // [place]
) {
  __shared__ Items pieces;
  __shared__ int from_left[2];  // before the span's start, and before its stop
  if (!loop_state->new_round) return;
  for (int number = blockIdx.x; number < n_spans; number += gridDim.x) {
    const SortSpan span = spans[number];
    const int length = span.stop - span.start;
    const int start = span.start - ((span.start - span.segment_start) & (2 * run_length - 1));
    const int middle = min(start + run_length, (i64)span.segment_stop);
    const int stop = min(middle + run_length, (i64)span.segment_stop);
    if (threadIdx.x < 2) {
      from_left[threadIdx.x] = count_from_left(keys, start, middle, stop, span.start - start + threadIdx.x * length);
    }
    __syncthreads();

    const int n_left = from_left[1] - from_left[0];
    const int first_left = start + from_left[0];
    const int first_right = middle + (span.start - first_left);
    for (int index = threadIdx.x; index < length; index += SPAN_THREADS) {
      const int place = index < n_left ? first_left + index : first_right + (index - n_left);
      pieces.keys[index] = keys[place];
      pieces.rows[index] = rows[place];
    }
    __syncthreads();

    for (int index = threadIdx.x; index < length; index += SPAN_THREADS) {
      const int target = span.start + merged_place(pieces.keys, 0, n_left, length, index);
      merged_keys[target] = pieces.keys[index];
      merged_rows[target] = pieces.rows[index];
    }
  }
}

// The sum over the block's lower threads, plus `carried`, to which the sum over all of them is then added. Every thread
// of the block must call it.
__device__ inline i64 sum_before_thread(i64 amount, i64& carried) {
  __shared__ i64 warp_totals[WARP_SIZE];
  const i64 running = sum_up_to_lane(amount);
  __syncthreads();  // The previous call may still be reading `warp_totals`.
  if (lane_in_warp() == WARP_SIZE - 1) warp_totals[warp_in_block()] = running;
  __syncthreads();
  i64 before = running - amount;
#pragma unroll 1
  for (int warp = 0; warp < warps_in_block(); ++warp) {
    if (warp == warp_in_block()) before += carried;
    carried += warp_totals[warp];
  }
  return before;
}

// The first half of the prefix sums of the rows' amounts, in the rows' order. Here the spans are all of full length.
//
// The grid has any number of blocks, of SPAN_THREADS threads. A block takes one span at a time.
extern "C" __global__ void __launch_bounds__(SPAN_THREADS) sum_within_spans(
    const LoopState* loop_state,
    int n_rows,
    const int* __restrict__ rows,     // [place]
    const i64* __restrict__ amounts,  // [row]
    i64* __restrict__ place_sums,     // [place, and one more]: the sum before it within its span
    i64* __restrict__ span_sums       // [span]: its total
) {
  if (!loop_state->new_round) return;
  for (i64 span = blockIdx.x; span * SPAN_PLACES <= n_rows; span += gridDim.x) {
    i64 total = 0;
#pragma unroll 1
    for (i64 place = span * SPAN_PLACES + threadIdx.x; place < (span + 1) * SPAN_PLACES; place += SPAN_THREADS) {
      const i64 before = sum_before_thread(place < n_rows ? amounts[rows[place]] : 0, total);
      if (place <= n_rows) place_sums[place] = before;
    }
    if (threadIdx.x == 0) span_sums[span] = total;
  }
}

// The second half, which replaces each span's total by the sum before the span.
//
// The grid is one block.
extern "C" __global__ void sum_over_spans(
    const LoopState* loop_state,
    int n_rows,
    i64* span_sums  // [span]
) {
  if (!loop_state->new_round) return;
  const int n_spans = n_rows / SPAN_PLACES + 1;
  i64 total = 0;
  for (int first = 0; first < n_spans; first += blockDim.x) {
    const int span = first + threadIdx.x;
    const i64 before = sum_before_thread(span < n_spans ? span_sums[span] : 0, total);
    if (span < n_spans) span_sums[span] = before;
  }
}

// Adds terms whose largest magnitudes have been noted.
//
// The grid is (any number of blocks, sums).
extern "C" __global__ void sum_terms(
    const LoopState* loop_state,
    const double* __restrict__ terms,  // [sum][term]
    int n_terms,
    FixedSum* sums                     // [sum]
) {
  if (!loop_state->new_round) return;
  add_terms(sums + blockIdx.y, terms + (i64)blockIdx.y * n_terms, n_terms);
}

// Moves a metric's finished sums to the round's row of the log, and leaves zeros for the next round.
//
// The grid is one block.
extern "C" __global__ void log_sums(
    const Settings settings,
    const LoopState* loop_state,
    FixedSum* sums,         // [sum]
    int n_sums,
    FixedSum* logged_sums,  // [logged round][sum of any metric]
    int first_sum,          // the metric's first among those
    int sums_per_round
) {
  if (!loop_state->new_round) return;
  const i64 logged_round = current_round(settings, loop_state) - loop_state->first_tree / settings.n_outputs;
#pragma unroll 1
  for (int index = threadIdx.x; index < n_sums; index += blockDim.x) {
    FixedSum sum = sums[index];
    sum.shift = fixed_point_shift(sum.largest_bits);
    logged_sums[logged_round * sums_per_round + first_sum + index] = sum;
    sums[index] = {};
  }
}
