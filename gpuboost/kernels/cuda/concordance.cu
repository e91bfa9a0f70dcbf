// The terms of Harrell's concordance index. `RiskSets.concordance` of losses/survival.py is the definition.
//
// The rows stand in the order of their exit ranks, and those of one rank have been sorted by score. The rows that agree
// in the rank's bits above some bit are a group, whose earlier half has a 0 there and whose later half a 1. Merging the
// halves bit by bit sorts the groups, and shows on the way how many later rows each earlier event outscores.

// Merges the halves of each group, and lists each earlier event's half wins and pairs, times its weight.
//
// The grid has any number of blocks. A thread takes one place at a time.
extern "C" __global__ void compare_halves(
    const LoopState* loop_state,
    int n_rows,
    int n_segments,                            // the exit ranks
    int bit,
    const int* __restrict__ segment_of_place,  // [place]: its exit rank
    const int* __restrict__ segment_starts,    // each rank's first place, and then the number of places
    const u64* __restrict__ keys,              // [place]
    const int* __restrict__ rows,              // [place]
    const double* __restrict__ event_weights,  // [row]: 0 for a censored one
    const i64* __restrict__ span_sums,         // These two are the prefix sums of the rows' whole weights.
    const i64* __restrict__ place_sums,
    u64* __restrict__ merged_keys,             // [place]
    int* __restrict__ merged_rows,             // [place]
    double* __restrict__ terms,                // [half wins or pairs][place]
    FixedSum* sums                             // [half wins or pairs]
) {
  if (!loop_state->new_round) return;
  const i64 ranks_per_half = 1ll << bit;
  double most_half_wins = 0;
  double most_pairs = 0;
  for (i64 place = thread_in_grid(); place < n_rows; place += threads_in_grid()) {
    const i64 first_rank = segment_of_place[place] & ~(2 * ranks_per_half - 1);
    const int start = segment_starts[first_rank];
    const int middle = segment_starts[min(first_rank + ranks_per_half, (i64)n_segments)];
    const int stop = segment_starts[min(first_rank + 2 * ranks_per_half, (i64)n_segments)];
    const int target = merged_place(keys, start, middle, stop, place);
    const int row = rows[place];
    merged_keys[target] = keys[place];
    merged_rows[target] = row;

    double half_wins = 0;
    double pairs = 0;
    if (place < middle && event_weights[row] != 0) {
      const int ties_start = middle + (target - place);
      const bool has_ties = ties_start < stop && keys[ties_start] == keys[place];
      const int ties_stop = has_ties ? find_ties(keys, {ties_start, stop}, ties_start).stop : ties_start;
      const i64 before_half = sum_before(span_sums, place_sums, middle);
      const i64 below = sum_before(span_sums, place_sums, ties_start) - before_half;
      const i64 up_to = sum_before(span_sums, place_sums, ties_stop) - before_half;
      half_wins = event_weights[row] * (double)(below + up_to);
      pairs = event_weights[row] * (double)(sum_before(span_sums, place_sums, stop) - before_half);
    }
    terms[place] = half_wins;
    terms[n_rows + place] = pairs;
    most_half_wins = fmax(most_half_wins, half_wins);
    most_pairs = fmax(most_pairs, pairs);
  }
  note_largest(sums, most_half_wins);
  note_largest(sums + 1, most_pairs);
}
