// The powers of two by which a tree's gradients and hessians are multiplied before they are rounded to integers.
// `choose_shift` in exact/sums.py is the definition, and says why they come from counts of the values' exponents.

// The exponent fields that some value has, rising, and how many values have each.
struct ExponentList {
  u32 counts[N_EXPONENTS];
  int fields[N_EXPONENTS];
};

// What the counts by exponent tell about one tree's gradients, or about its hessians.
struct Magnitudes {
  double scale;
  double sum_of_powers;  // of the values' magnitudes, each rounded down to a power of two first
  int n_values;
  bool are_finite;
};

// Whether, with the values multiplied by 2^shift, any sum of them is exact in float64 and 32-bit cells seldom carry.
__device__ inline bool shift_fits(const ExponentList& list, int n_fields, int n_values, int shift) {
  double largest_sum = 0;
  double largest_carried = 0;  // A value causes at most one carry, so here it counts for at most 2^32.
#pragma unroll 1
  for (int index = 0; index < n_fields; ++index) {
    const int n_bits = list.fields[index] - (FLOAT_BIAS - 1) + shift;  // The scaled values are below 2^n_bits.
    const bool rounds_to_zero = n_bits < 0;
    if (rounds_to_zero) continue;
    largest_sum += list.counts[index] * power_of_two(n_bits);
    largest_carried += list.counts[index] * power_of_two(min(n_bits, 32));
  }
  const int allowed_carries = 256 + n_values / 512;
  return shift <= HIGHEST_SHIFT && largest_sum < 0x1p53 && largest_carried < allowed_carries * 0x1p32;
}

// The values that even the highest scale rounds to zero are left out.
__device__ inline double sum_powers(const ExponentList& list, int n_fields, int power) {
  constexpr int LOWEST_FIELD = FLOAT_BIAS - 1 - HIGHEST_SHIFT;
  double sum = 0;
#pragma unroll 1
  for (int index = 0; index < n_fields; ++index) {
    if (list.fields[index] < LOWEST_FIELD) continue;
    sum += list.counts[index] * power_of_two(power * (list.fields[index] - FLOAT_BIAS));
  }
  return sum;
}

// Reads `exponent_counts`, which is [exponent field], and clears it for the next round. Every thread of a block of
// N_EXPONENTS must call it: each takes one count, and then tries one shift.
__device__ inline Magnitudes measure_magnitudes(u32* exponent_counts, int power) {
  __shared__ ExponentList list;
  const int field = threadIdx.x;
  const u32 count = exponent_counts[field];
  exponent_counts[field] = 0;

  Magnitudes magnitudes;
  magnitudes.n_values = scan_block(count).total;
  const Scan listed = scan_block(count > 0);
  if (count > 0) {
    list.counts[listed.before] = count;
    list.fields[listed.before] = field;
  }
  magnitudes.are_finite = __syncthreads_count(count > 0 && field == NON_FINITE) == 0;
  magnitudes.sum_of_powers = sum_powers(list, listed.total, power);

  // If a shift fits then so do all lower ones, so their number tells the highest.
  const int shift = LOWEST_SHIFT + (int)threadIdx.x;
  const int n_fitting = __syncthreads_count(shift_fits(list, listed.total, magnitudes.n_values, shift));
  magnitudes.scale = power_of_two(LOWEST_SHIFT + max(n_fitting - 1, 0));
  return magnitudes;
}
