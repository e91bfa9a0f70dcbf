// The terms of average precision, and of its mean over queries. `average_precision` of engine/average_precision.py and
// `Rankings.mean_average_precision` of losses/ranking.py are the definitions.

// A positive row's term is its weight times the precision of the rows that score at least as high.
//
// The grid has any number of blocks. A thread takes one place at a time.
extern "C" __global__ void list_precision_terms(
    const LoopState* loop_state,
    int n_rows,
    const u64* __restrict__ keys,              // [place], rising
    const int* __restrict__ rows,              // [place]
    const i64* __restrict__ whole_weights,     // [row]
    const i64* __restrict__ negative_weights,  // [row]: 0 for a positive row
    const i64* __restrict__ span_sums,         // These two are the prefix sums of the negative rows' weights,
    const i64* __restrict__ place_sums,
    const i64* __restrict__ all_span_sums,     // and these two of all rows' weights.
    const i64* __restrict__ all_place_sums,
    double* __restrict__ terms,                // [place]
    FixedSum* sums                             // one
) {
  if (!loop_state->new_round) return;
  const i64 negative_total = sum_before(span_sums, place_sums, n_rows);
  const i64 total = sum_before(all_span_sums, all_place_sums, n_rows);
  double largest = 0;
  for (i64 place = thread_in_grid(); place < n_rows; place += threads_in_grid()) {
    const int row = rows[place];
    const i64 positive_weight = whole_weights[row] - negative_weights[row];
    double term = 0;
    if (positive_weight != 0) {
      const int first_tied = find_ties(keys, {0, n_rows}, place).start;
      const i64 predicted = total - sum_before(all_span_sums, all_place_sums, first_tied);
      const i64 false_alarms = negative_total - sum_before(span_sums, place_sums, first_tied);
      term = (double)(predicted - false_alarms) / (double)predicted * (double)positive_weight;
    }
    terms[place] = term;
    largest = fmax(largest, term);
  }
  note_largest(sums, largest);
}

// The segments are the queries, each sorted by falling score. Where a relevant row stands, the term is the number of
// its query's relevant rows up to and with it, times the place's factor.
//
// The grid has any number of blocks. A thread takes one place at a time.
extern "C" __global__ void list_hit_terms(
    const LoopState* loop_state,
    int n_rows,
    const int* __restrict__ segment_of_place,  // [place]
    const int* __restrict__ segment_starts,    // each query's first place, and then the number of places
    const i64* __restrict__ span_sums,         // These two count the relevant rows before each place.
    const i64* __restrict__ place_sums,
    const double* __restrict__ hit_factor,     // [place]
    double* __restrict__ terms,                // [place]
    FixedSum* sums                             // one
) {
  if (!loop_state->new_round) return;
  double largest = 0;
  for (i64 place = thread_in_grid(); place < n_rows; place += threads_in_grid()) {
    const i64 up_to_place = sum_before(span_sums, place_sums, place + 1);
    const bool is_relevant = up_to_place > sum_before(span_sums, place_sums, place);
    double term = 0;
    if (is_relevant) {
      const i64 before_query = sum_before(span_sums, place_sums, segment_starts[segment_of_place[place]]);
      term = (double)(up_to_place - before_query) * hit_factor[place];
    }
    terms[place] = term;
    largest = fmax(largest, term);
  }
  note_largest(sums, largest);
}
