// The terms of NDCG. `Rankings.ndcg` of losses/ranking.py is the definition.
//
// The segments are the queries, and each is sorted by falling score.

// Each place's term is the mean gain of the rows that are tied for it, times its factor.
//
// The grid has any number of blocks. A thread takes one place at a time.
extern "C" __global__ void list_ndcg_terms(
    const LoopState* loop_state,
    int n_rows,
    const u64* __restrict__ keys,              // [place]
    const int* __restrict__ segment_of_place,  // [place]
    const int* __restrict__ segment_starts,    // each query's first place, and then the number of places
    const i64* __restrict__ span_sums,         // These two are the prefix sums of the gains.
    const i64* __restrict__ place_sums,
    const double* __restrict__ gain_factor,    // [place]
    double* __restrict__ terms,                // [place]
    FixedSum* sums                             // one
) {
  if (!loop_state->new_round) return;
  double largest = 0;
  for (i64 place = thread_in_grid(); place < n_rows; place += threads_in_grid()) {
    double term = 0;
    if (gain_factor[place] != 0) {
      const int query = segment_of_place[place];
      const Range ties = find_ties(keys, {segment_starts[query], segment_starts[query + 1]}, place);
      const i64 gains = sum_before(span_sums, place_sums, ties.stop) - sum_before(span_sums, place_sums, ties.start);
      term = (double)gains / (ties.stop - ties.start) * gain_factor[place];
    }
    terms[place] = term;
    largest = fmax(largest, term);
  }
  note_largest(sums, largest);
}
