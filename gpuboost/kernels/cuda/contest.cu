// Finding the best of the splits that a warp's lanes hold.

constexpr int NO_FEATURE = -1;

struct Contender {
  double split_score;
  int rank;   // the `tie_rank` of its feature
  int index;  // whatever the caller wants to know of the winner
};

__device__ inline Contender better_of(const Contender& first, const Contender& second) {
  return is_better_split(second.split_score, second.rank, first.split_score, first.rank) ? second : first;
}

// The first of each `n_lanes` neighbours gets their best. Of equal ones, that is the lowest lane's. `n_lanes` is a
// power of two, and all lanes of the warp must call it.
__device__ inline Contender best_of_lanes(Contender best, int n_lanes) {
#pragma unroll 1
  for (int distance = 1; distance < n_lanes; distance *= 2) {
    Contender other;
    other.split_score = __shfl_down_sync(ALL_LANES, best.split_score, distance);
    other.rank = __shfl_down_sync(ALL_LANES, best.rank, distance);
    other.index = __shfl_down_sync(ALL_LANES, best.index, distance);
    best = better_of(best, other);
  }
  return best;
}
