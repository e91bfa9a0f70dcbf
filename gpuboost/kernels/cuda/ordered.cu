// What the kernels share whose results depend on the order of the scores: keys, searches, prefix sums and exact sums.
//
// Those kernels run once a round, on the training rows or on the validation rows, and count rows from the first of
// these. A place is a position in some order of them. A segment is a range of places that is sorted on its own.

// An integer that orders numbers as their values do. Adding zero gives both zeros one key.
__device__ inline u64 key_of(double value) {
  constexpr u64 SIGN_BIT = 1ull << 63;
  const u64 bits = __double_as_longlong(value + 0.0);
  return bits & SIGN_BIT ? ~bits : bits | SIGN_BIT;
}

__device__ inline double value_of_key(u64 key) {
  constexpr u64 SIGN_BIT = 1ull << 63;
  return __longlong_as_double(key & SIGN_BIT ? key ^ SIGN_BIT : ~key);
}

struct Range {
  int start;
  int stop;
};

// The first place in a range of rising keys whose key is above this one, or with `passes_ties` unset not below it.
__device__ inline int search_keys(const u64* keys, Range range, u64 key, bool passes_ties) {
  while (range.start < range.stop) {
    const int middle = range.start + (range.stop - range.start) / 2;
    const bool passes = passes_ties ? keys[middle] <= key : keys[middle] < key;
    if (passes) {
      range.start = middle + 1;
    } else {
      range.stop = middle;
    }
  }
  return range.start;
}

// The places of a sorted segment that have the key of this one. A key without ties needs no search.
__device__ inline Range find_ties(const u64* keys, Range segment, int place) {
  const u64 key = keys[place];
  Range ties = {place, place + 1};
  if (place > segment.start && keys[place - 1] == key) {
    ties.start = search_keys(keys, {segment.start, place}, key, /* passes_ties */ false);
  }
  if (ties.stop < segment.stop && keys[ties.stop] == key) {
    ties.stop = search_keys(keys, {ties.stop, segment.stop}, key, /* passes_ties */ true);
  }
  return ties;
}

// Where a place's key goes when two neighbouring runs of rising keys are merged. Ties keep their order.
__device__ inline int merged_place(const u64* keys, int start, int middle, int stop, int place) {
  if (place < middle) return place + search_keys(keys, {middle, stop}, keys[place], /* passes_ties */ false) - middle;
  return search_keys(keys, {start, middle}, keys[place], /* passes_ties */ true) + place - middle;
}

// The sum of the amounts before a place, from what `sum_within_spans` and `sum_over_spans` have left.
__device__ inline i64 sum_before(const i64* span_sums, const i64* place_sums, int place) {
  return span_sums[place / SPAN_PLACES] + place_sums[place];
}

// `fixed_point_sum` of exact/sums.py takes two kernels here. The first writes the terms, and notes the largest of their
// magnitudes. The second, `sum_terms`, scales the terms by that one and adds them.

// Every lane of the warp must call it, with the largest magnitude among its own terms.
__device__ inline void note_largest(FixedSum* sum, double magnitude) {
  const u64 bits = max_of_warp((u64)__double_as_longlong(magnitude));
  if (lane_in_warp() == 0 && bits != 0) atomicMax(&sum->largest_bits, bits);
}

// The exponent of the power of two that takes the largest magnitude to just below 2^PART_BITS.
__device__ inline int fixed_point_shift(u64 largest_bits) {
  constexpr int HIGHEST_FIXED_POINT_SHIFT = 1000;
  const int exponent = (int)(largest_bits >> DOUBLE_FRACTION_BITS) - DOUBLE_BIAS + 1;
  return min(PART_BITS - exponent, HIGHEST_FIXED_POINT_SHIFT);
}

// All threads of the grid's first axis must call it.
__device__ inline void add_terms(FixedSum* sum, const double* terms, int n_terms) {
  const double scale = power_of_two(fixed_point_shift(sum->largest_bits));
  i64 high = 0;
  i64 low = 0;
  for (i64 index = thread_in_grid(); index < n_terms; index += threads_in_grid()) {
    const double scaled = terms[index] * scale;
    const double whole = rint(scaled);
    high += (i64)whole;
    low += __double2ll_rn((scaled - whole) * power_of_two(PART_BITS));
  }
  high = sum_up_to_lane(high);
  low = sum_up_to_lane(low);
  if (lane_in_warp() != WARP_SIZE - 1) return;
  if (high != 0) atomicAdd((u64*)&sum->high, (u64)high);
  if (low != 0) atomicAdd((u64*)&sum->low, (u64)low);
}
