// Keeping a loss's widths in step with its residuals. engine/following.py is the definition.
//
// The variant gives `follow`, which writes an output's new parameter and smoothing from a `Reading`, and
// READINGS_PER_GROWTH.

__device__ inline bool is_reading(i64 n_rounds) {
  i64 reading = 1;
  while (reading < n_rounds) {
    reading += max(reading / READINGS_PER_GROWTH, 1ll);
  }
  return reading == n_rounds;
}

// One output's sampled residuals.
struct Sample {
  const u64* magnitudes;  // [sampled row]: the bits of a magnitude, or 0 if it is not counted
  const float* weight;    // [row], or null
  int length;
  int stride;
  double weight_scale;  // as in `integer_weights`

  __device__ u64 whole_weight(int index) const {
    return weight ? max(__double2ll_rn(weight[(i64)index * stride] * weight_scale), 1ll) : 1;
  }
};

// Fixes the next digit of the median, from the weights of the magnitudes that have its digits so far.
__device__ inline void pick_median_digit(const u64* sums, bool is_first, Selection& median) {
  if (is_first) {
    i64 total_weight = 0;
#pragma unroll 1
    for (int digit = 0; digit < DIGIT_VALUES; ++digit) {
      total_weight += sums[digit];
    }
    median.wanted_weight = divide_rounding_up(total_weight, 2);
  }
  int digit = 0;
  for (; (i64)sums[digit] < median.wanted_weight; ++digit) {
    median.wanted_weight -= sums[digit];
  }
  median.prefix = median.prefix * DIGIT_VALUES + digit;
}

// The weighted median of the counted magnitudes, of which there must be one. Every thread of the block must call it.
__device__ inline double select_median(const Sample& sample) {
  constexpr int DIGIT_BITS = 64 / KEY_DIGITS;
  __shared__ u64 sums[DIGIT_VALUES];
  __shared__ Selection median;
  if (threadIdx.x == 0) median = {};
#pragma unroll 1
  for (int pass = 0; pass < KEY_DIGITS; ++pass) {
    for (int digit = threadIdx.x; digit < DIGIT_VALUES; digit += blockDim.x) {
      sums[digit] = 0;
    }
    __syncthreads();
    for (int index = threadIdx.x; index < sample.length; index += blockDim.x) {
      const u64 bits = sample.magnitudes[index];
      const u64 digits = bits >> (DIGIT_BITS * (KEY_DIGITS - 1 - pass));
      if (bits != 0 && digits / DIGIT_VALUES == median.prefix) {
        add_to_shared_sum(&sums[digits % DIGIT_VALUES], sample.whole_weight(index));
      }
    }
    __syncthreads();
    if (threadIdx.x == 0) pick_median_digit(sums, pass == 0, median);
    __syncthreads();
  }
  return __longlong_as_double(median.prefix);
}

// After a round that ends with a reading, gives each output the widths for its typical residual.
//
// The grid has a block for each output.
extern "C" __global__ void __launch_bounds__(1024) follow_residuals(
    const Settings settings,
    const LoopState* loop_state,
    int stride,                         // Every so many-th training row is read.
    const double* __restrict__ scores,  // [output][row]
    const double* __restrict__ target,  // [target][row]
    const float* __restrict__ weight,   // [row], or null
    const double* first_parameters,     // [output]
    u64* magnitudes,                    // [output][sampled row]
    double* parameters,                 // [output]
    double* smoothing                   // [output]
) {
  if (!loop_state->new_round) return;
  const i64 n_rounds = current_round(settings, loop_state);
  if (!is_reading(n_rounds)) return;
  const int output = blockIdx.x;
  const int length = divide_rounding_up((i64)settings.n_train, stride);
  scores += (i64)output * settings.n_rows;
  target += target_offset(settings, output);
  magnitudes += (i64)output * length;

  int n_own = 0;
  for (int index = threadIdx.x; index < length; index += blockDim.x) {
    const i64 row = (i64)index * stride;
    const double magnitude = fabs(target[row] - scores[row]);
    const bool is_counted = magnitude > 0;
    magnitudes[index] = is_counted ? __double_as_longlong(magnitude) : 0;
    n_own += is_counted;
  }
  const int n_counted = scan_block(n_own).total;

  constexpr int TOTAL_WEIGHT_BITS = 51;
  const int count_bits = 32 - __clz(n_counted);
  const Sample sample = {magnitudes, weight, length, stride, power_of_two(TOTAL_WEIGHT_BITS - count_bits)};
  Reading reading = {};
  reading.typical_residual = n_counted == 0 ? 1 : select_median(sample);
  if (threadIdx.x != 0) return;
  reading.parameter = first_parameters[output];
  reading.total_rate = n_rounds * settings.learning_rate;
  double widths[2];
  follow(reading, widths);
  parameters[output] = widths[0];
  smoothing[output] = widths[1];
}
