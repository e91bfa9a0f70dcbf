// A round's gradients and metric sums. source.py generates `Row`, and from the loss's programs
// `evaluate(row, results)` and `couple(row, results)`; and it sets N_METRICS, WEIGHTED and COUPLED.

// For a loss whose outputs depend on each other: each row's peak, top and total.
extern "C" __global__ void couple_outputs(const Settings settings, const LoopState* loop_state,
                                          const double* __restrict__ scores, Coupling* __restrict__ couplings) {
  if (!COUPLED || !loop_state->new_round) return;
  for (i64 index = thread_in_grid(); index < settings.n_rows; index += threads_in_grid()) {
    Coupling coupling = {scores[index], 0, 0.f};
    for (int output = 1; output < settings.n_outputs; ++output) {
      const double score = scores[(i64)output * settings.n_rows + index];
      if (score > coupling.max_score) coupling = {score, output, 0.f};
    }
    Row row = {};
    row.max_score = coupling.max_score;
    for (int output = 0; output < settings.n_outputs; ++output) {
      float term[1];
      row.score = scores[(i64)output * settings.n_rows + index];
      couple(row, term);
      coupling.sum_exp += term[0];
    }
    couplings[index] = coupling;
  }
}

// Most terms fall in two or three buckets, so each bucket has a copy for each thread of half a warp.
constexpr int COPIES = 16;
constexpr int N_SUMS = N_METRICS * N_BUCKETS;

// The grid's second axis is the output.
extern "C" __global__ void compute_gradients(const Settings settings, const LoopState* loop_state,
                                             const double* __restrict__ scores, const double* __restrict__ target,
                                             const float* __restrict__ weight, const Coupling* __restrict__ couplings,
                                             const u8* __restrict__ draws, float2* __restrict__ derivatives,
                                             const double* __restrict__ parameters, u32* exponents, u64* buckets) {
  __shared__ u32 seen[2 * 256];
  __shared__ u64 sums[N_SUMS * COPIES + 1];
  if (!loop_state->new_round) return;
  const int output = blockIdx.y;
  const i64 logged_round = (loop_state->tree - loop_state->first_tree) / settings.n_outputs;
#pragma unroll 1
  for (int field = threadIdx.x; field < 2 * 256; field += blockDim.x) seen[field] = 0;

  for (int part = 0; part < (settings.n_rows > settings.n_train ? 2 : 1); ++part) {  // training, validation
#pragma unroll 1
    for (int place = threadIdx.x; place < N_SUMS * COPIES; place += blockDim.x) sums[place] = 0;
    __syncthreads();
    const i64 start = part ? settings.n_train : 0, stop = part ? settings.n_rows : settings.n_train;
    for (i64 index = start + thread_in_grid(); index < stop; index += threads_in_grid()) {
      Row row = {};
      row.score = scores[(i64)output * settings.n_rows + index];
      row.target = target[target_offset(settings, output) + index];
      row.parameter = parameters[output];
      row.output = output;
      if (WEIGHTED) row.weight = weight[index];
      if (COUPLED) {
        const Coupling coupling = couplings[index];
        row.max_score = coupling.max_score;
        row.argmax = coupling.argmax;
        row.sum_exp = coupling.sum_exp;
      }
      if (!part) {  // Only a program that is given its derivatives reads these, and for others the load is dropped.
        const float2 given = derivatives[(i64)output * settings.n_train + index];
        row.gradient = given.x;
        row.hessian = given.y;
      }
      float results[2 + N_METRICS];
      evaluate(row, results);
#pragma unroll
      for (int metric = 0; metric < N_METRICS; ++metric) {
        const u32 bits = __float_as_uint(results[2 + metric]);
        const u64 term = ((bits & 0x7fffff) | 0x800000) << (bits >> 23 & 7);
        if (bits) atomicAdd(&sums[(metric * N_BUCKETS + (bits >> 26)) * COPIES + threadIdx.x % COPIES], term);
      }
      if (part) continue;
      derivatives[(i64)output * settings.n_train + index] = make_float2(results[0], results[1]);
#pragma unroll 1
      for (int copy = settings.n_draw_limits ? draws[index] : 1; copy; --copy) {
        atomicAdd(&seen[__float_as_uint(results[0]) >> 23 & 255], 1u);
        if (!settings.constant_hessian) atomicAdd(&seen[256 + (__float_as_uint(results[1]) >> 23 & 255)], 1u);
      }
    }
    __syncthreads();
    for (int place = threadIdx.x; place < N_SUMS; place += blockDim.x) {
      u64 sum = 0;
      for (int copy = 0; copy < COPIES; ++copy) sum += sums[place * COPIES + (copy + place) % COPIES];
      if (sum) atomicAdd(&buckets[(logged_round * 2 + part) * N_SUMS + place], sum);
    }
    __syncthreads();
  }
#pragma unroll 1
  for (int field = threadIdx.x; field < 2 * 256; field += blockDim.x)
    if (seen[field]) atomicAdd(&exponents[output * 2 * 256 + field], seen[field]);
}
