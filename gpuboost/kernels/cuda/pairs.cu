// LambdaMART's pair sums; portable/ranking.py has the definition. source.py generates `evaluate`.
// A thread sums for one place. Below the top ranks it has only those as partners.

extern "C" __global__ void sum_pairs(const double* __restrict__ scores, const i64* __restrict__ ranked,
                                     const i64* __restrict__ query, const i64* __restrict__ starts,
                                     const double* __restrict__ gain, const double* __restrict__ worth, int n_rows,
                                     int top_ranks, i64* __restrict__ sums) {
  for (i64 place = thread_in_grid(); place < n_rows; place += threads_in_grid()) {
    const i64 own = ranked[place], start = starts[query[place]];
    const i64 stop = place < start + top_ranks ? starts[query[place] + 1] : start + top_ranks;
    i64 gradient = 0, hessian = 0;
    for (i64 partner = start; partner < stop; ++partner) {
      const i64 other = ranked[partner];
      if (gain[own] == gain[other]) continue;
      const int sign = gain[own] > gain[other] ? 1 : -1;
      Pair pair = {};
      pair.score_difference = sign * (scores[own] - scores[other]);
      pair.ndcg_change = fabs(gain[own] - gain[other]) * fabs(worth[place] - worth[partner]);
      float results[2];
      evaluate(pair, results);
      gradient -= sign * __float2ll_rn(results[0]);
      hessian += __float2ll_rn(results[1]);
    }
    sums[own] = gradient;
    sums[n_rows + own] = hessian;
  }
}
