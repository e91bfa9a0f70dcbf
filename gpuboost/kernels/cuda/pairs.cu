// LambdaMART's derivatives. portable/ranking.py and losses/ranking.py have the definition.
//
// The segments are the queries, and each is sorted by falling score. The variant gives `evaluate`, which writes a
// `Pair`'s terms of the gradient and of the hessian, as whole numbers.

// Sums each row's pairs with the rows of its query that have another gain. A pair counts if one of its rows is within
// the query's first `truncation_level` places.
//
// The grid has any number of blocks. A thread takes one place at a time. Both rows of a pair compute its terms, which
// spares atomics.
extern "C" __global__ void sum_pairs(
    const LoopState* loop_state,
    int n_rows,
    const u64* __restrict__ keys,              // [place]: of its negated score
    const int* __restrict__ rows,              // [place]
    const int* __restrict__ segment_of_place,  // [place]
    const int* __restrict__ segment_starts,    // each query's first place, and then the number of places
    const i64* __restrict__ gain,              // [row]
    const double* __restrict__ ndcg_per_gain,  // [place]: what a unit of gain there adds to its query's NDCG
    const double* __restrict__ row_scale,      // [row]: what turns its sums into its derivatives
    int truncation_level,
    float2* __restrict__ derivatives           // [row]
) {
  if (!loop_state->new_round) return;
  for (i64 place = thread_in_grid(); place < n_rows; place += threads_in_grid()) {
    const int row = rows[place];
    const int query = segment_of_place[place];
    const int query_start = segment_starts[query];
    const bool is_at_top = place - query_start < truncation_level;
    const int partners_stop = is_at_top ? segment_starts[query + 1] : query_start + truncation_level;
    const double score = -value_of_key(keys[place]);
    i64 gradient = 0;
    i64 hessian = 0;
    for (int partner = query_start; partner < partners_stop; ++partner) {
      const i64 gain_difference = gain[row] - gain[rows[partner]];
      if (gain_difference == 0) continue;
      const int sign = gain_difference > 0 ? 1 : -1;  // The pair is seen from its more relevant row.
      const double partners_score = -value_of_key(keys[partner]);
      Pair pair = {};
      pair.score_difference = sign * (score - partners_score);
      pair.ndcg_change = fabs((double)gain_difference) * fabs(ndcg_per_gain[place] - ndcg_per_gain[partner]);
      float terms[2];
      evaluate(pair, terms);
      gradient -= sign * __float2ll_rn(terms[0]);
      hessian += __float2ll_rn(terms[1]);
    }
    derivatives[row] = make_float2(gradient * row_scale[row], hessian * row_scale[row]);
  }
}
