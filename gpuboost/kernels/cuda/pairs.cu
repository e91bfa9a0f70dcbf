// LambdaMART's sums over pairs of rows. portable/ranking.py has the definition.
//
// A place is a position in the rows' order by query, and within a query by falling score. The variant gives
// `evaluate`, which writes a `Pair`'s terms of the gradient and of the hessian, as whole numbers.

// Sums each row's pairs with the rows of its query that have another gain. A pair counts if one of its rows is within
// the query's first `truncation_level` places.
//
// The grid has any number of blocks. A thread takes one place at a time. Both rows of a pair compute its terms, which
// spares atomics.
extern "C" __global__ void sum_pairs(
    const double* __restrict__ scores,         // [row]
    const i64* __restrict__ ranked,            // [place]: its row
    const i64* __restrict__ query,             // [place]
    const i64* __restrict__ starts,            // each query's first place, and then the number of places
    const double* __restrict__ gain,           // [row]
    const double* __restrict__ ndcg_per_gain,  // [place]: what a unit of gain there adds to its query's NDCG
    int n_rows,
    int truncation_level,
    i64* __restrict__ sums                     // [gradient or hessian][row]
) {
  for (i64 place = thread_in_grid(); place < n_rows; place += threads_in_grid()) {
    const i64 row = ranked[place];
    const i64 query_start = starts[query[place]];
    const i64 top_stop = query_start + truncation_level;
    const i64 partners_stop = place < top_stop ? starts[query[place] + 1] : top_stop;
    i64 gradient = 0;
    i64 hessian = 0;
    for (i64 partner_place = query_start; partner_place < partners_stop; ++partner_place) {
      const i64 partner = ranked[partner_place];
      if (gain[row] == gain[partner]) continue;
      const int sign = gain[row] > gain[partner] ? 1 : -1;  // The pair is seen from its more relevant row.
      Pair pair = {};
      pair.score_difference = sign * (scores[row] - scores[partner]);
      pair.ndcg_change = fabs(gain[row] - gain[partner]) * fabs(ndcg_per_gain[place] - ndcg_per_gain[partner_place]);
      float terms[2];
      evaluate(pair, terms);
      gradient -= sign * __float2ll_rn(terms[0]);
      hessian += __float2ll_rn(terms[1]);
    }
    sums[row] = gradient;
    sums[n_rows + row] = hessian;
  }
}
