// A round's gradients and hessians, their counts by exponent, and the sums of the metrics so far.
//
// The variant gives the loss's two programs as functions of a `Row`. `evaluate` writes the gradient, the hessian and a
// term of each of N_METRICS metrics, and `couple` writes a term of `sum_exp`. WEIGHTED says that rows have weights, and
// COUPLED that the loss reads all of a row's outputs. It also sets what descent.cu needs.

constexpr int GRADIENT_RESULT = 0;
constexpr int HESSIAN_RESULT = 1;
constexpr int FIRST_METRIC_RESULT = 2;

constexpr int TRAINING = 0;
constexpr int VALIDATION = 1;

constexpr int N_METRIC_SUMS = N_METRICS * N_BUCKETS;
// Most terms fall in two or three buckets. So that their atomics seldom collide, a block has a copy of each bucket for
// each lane of half a warp.
constexpr int BUCKET_COPIES = 16;

// For a loss that couples its outputs, finds what it reads of all of a row's scores.
//
// The grid has any number of blocks. A thread takes one row at a time.
extern "C" __global__ void couple_outputs(
    const Settings settings,
    const LoopState* loop_state,
    const double* __restrict__ scores,  // [output][row]
    Coupling* __restrict__ couplings    // [row]
) {
  if (!COUPLED || !loop_state->new_round) return;
  for (i64 row = thread_in_grid(); row < settings.n_rows; row += threads_in_grid()) {
    Coupling coupling = {};
    coupling.max_score = scores[row];
    for (int output = 1; output < settings.n_outputs; ++output) {
      const double score = scores[(i64)output * settings.n_rows + row];
      if (score > coupling.max_score) {
        coupling.max_score = score;
        coupling.argmax = output;
      }
    }
    Row inputs = {};
    inputs.max_score = coupling.max_score;
    for (int output = 0; output < settings.n_outputs; ++output) {
      float term;
      inputs.score = scores[(i64)output * settings.n_rows + row];
      couple(inputs, &term);
      coupling.sum_exp += term;
    }
    couplings[row] = coupling;
  }
}

// What `evaluate` may read of one row and one output, apart from given derivatives. The compiler drops the loads of
// what it does not read.
__device__ __forceinline__ Row read_inputs(const Settings& settings, int output, i64 row, const double* scores,
                                           const double* target, const float* weight, const Coupling* couplings,
                                           const double* parameters, const double* smoothing) {
  Row inputs = {};
  inputs.score = scores[(i64)output * settings.n_rows + row];
  inputs.other_score = scores[(i64)((output + 1) % settings.n_outputs) * settings.n_rows + row];
  inputs.target = target[target_offset(settings, output) + row];
  inputs.parameter = parameters[output];
  inputs.smoothing = smoothing[output];
  inputs.output = output;
  if (WEIGHTED) inputs.weight = weight[row];
  if (COUPLED) {
    const Coupling coupling = couplings[row];
    inputs.max_score = coupling.max_score;
    inputs.argmax = coupling.argmax;
    inputs.sum_exp = coupling.sum_exp;
  }
  return inputs;
}

// Terms are summed exactly, as exact/sums.py describes: a term's sign and the top five bits of its exponent name its
// bucket, and the other three bits shift its significand. `block_sums` is [metric][bucket][copy].
__device__ __forceinline__ void add_metric_term(u64* block_sums, int metric, float term) {
  constexpr u32 LEADING_ONE = 1u << FLOAT_FRACTION_BITS;
  constexpr int SHIFT_BITS = 3;
  const u32 bits = __float_as_uint(term);
  const u32 significand = (bits % LEADING_ONE) | LEADING_ONE;
  const u64 shifted = significand << (exponent_field(term) % (1 << SHIFT_BITS));
  const u32 bucket = bits >> (FLOAT_FRACTION_BITS + SHIFT_BITS);
  const u32 copy = threadIdx.x % BUCKET_COPIES;
  if (bits != 0) add_to_shared_sum(&block_sums[(metric * N_BUCKETS + bucket) * BUCKET_COPIES + copy], shifted);
}

// Adds all copies of the block's sums to `buckets`, which is [metric][bucket].
__device__ __forceinline__ void flush_metric_sums(const u64* block_sums, u64* buckets) {
  for (int bucket = threadIdx.x; bucket < N_METRIC_SUMS; bucket += blockDim.x) {
    u64 sum = 0;
    for (int turn = 0; turn < BUCKET_COPIES; ++turn) {
      const int copy = (turn + bucket) % BUCKET_COPIES;  // Neighbouring threads read different banks.
      sum += block_sums[bucket * BUCKET_COPIES + copy];
    }
    if (sum != 0) atomicAdd(&buckets[bucket], sum);
  }
}

// `block_counts` is [gradient or hessian][exponent field]. A row counts once for each draw.
__device__ __forceinline__ void count_exponents(u32* block_counts, const Settings& settings, float gradient,
                                                float hessian, int n_draws) {
#pragma unroll 1
  for (; n_draws != 0; --n_draws) {
    atomicAdd(&block_counts[exponent_field(gradient)], 1u);
    if (!settings.constant_hessian) atomicAdd(&block_counts[N_EXPONENTS + exponent_field(hessian)], 1u);
  }
}

__device__ __forceinline__ void flush_exponent_counts(const u32* block_counts, u32* exponent_counts) {
#pragma unroll 1
  for (int index = threadIdx.x; index < 2 * N_EXPONENTS; index += blockDim.x) {
    if (block_counts[index] != 0) atomicAdd(&exponent_counts[index], block_counts[index]);
  }
}

template <class Cell>
__device__ __forceinline__ void clear_shared(Cell* cells, int n_cells) {
#pragma unroll 1
  for (int cell = threadIdx.x; cell < n_cells; cell += blockDim.x) {
    cells[cell] = 0;
  }
}

// Writes a row's score to its place in the log, if it has one. For each 32 rows, `log_marks` has a word with a bit for
// each logged one, and then the number of logged rows before them.
__device__ __forceinline__ void log_score(const u32* log_marks, double* score_log, u32 row, double score) {
  const u32* own_marks = log_marks + 2 * (row / 32);
  const u32 own_bit = 1u << (row % 32);
  if (own_marks[0] & own_bit) score_log[own_marks[1] + __popc(own_marks[0] & (own_bit - 1))] = score;
}

// At the start of a round, computes the training rows' derivatives and counts their exponents, and sums the metrics
// of the training rows and then of the validation rows. It logs the scores of those that have a place in the log. With
// one output, `adds_last_tree` first does the work of `update_scores` for the tree that has just been closed, which
// saves a launch and a pass over the scores.
//
// The grid is (any number of blocks, outputs). A thread takes one row at a time, and a block gathers its counts and
// sums in shared memory.
extern "C" __global__ void compute_gradients(
    const Settings settings,
    const LoopState* loop_state,
    int adds_last_tree,
    const Route* __restrict__ routes,        // [tree slot][node]
    const Node* __restrict__ nodes,          // [logged tree][node]
    const Split* __restrict__ splits,        // [logged tree][node]
    const u8* __restrict__ by_column,        // [pack][row]
    const int* __restrict__ entries,         // [entry]
    const i64* __restrict__ entry_starts,    // [row and one more]
    const NodeId* __restrict__ node_of_row,  // [tree slot][row]
    double* __restrict__ scores,             // [output][row]
    const double* __restrict__ target,       // [target][row]
    const float* __restrict__ weight,        // [row], or null unless WEIGHTED
    const Coupling* __restrict__ couplings,  // [row], or null unless COUPLED
    const u8* __restrict__ draws,            // [sample][training row], or null without row sampling
    float2* __restrict__ derivatives,        // [output][training row]: the gradient and the hessian
    const double* __restrict__ parameters,   // [output]
    const double* __restrict__ smoothing,    // [output]
    u32* exponent_counts,                    // [output][gradient or hessian][exponent field]
    int n_sum_groups,                        // 1, or the number of outputs if each has sums of its own
    u64* buckets,                            // [logged round][training or validation][group][metric][bucket]
    int n_logged_rows,
    const u32* __restrict__ log_marks,       // as `log_score` reads them, or null if no row is logged
    double* __restrict__ score_log           // [logged round][output][logged row]
) {
  __shared__ u32 block_counts[2 * N_EXPONENTS];
  __shared__ u64 block_sums[N_METRIC_SUMS * BUCKET_COPIES + 1];  // There may be no metric, but no array may be empty.
  if (!loop_state->new_round) return;
  const int output = blockIdx.y;
  const i64 logged_round = current_round(settings, loop_state) - loop_state->first_tree / settings.n_outputs;
  const int last_part = settings.n_rows > settings.n_train ? VALIDATION : TRAINING;
  derivatives += (i64)output * settings.n_train;
  draws += draw_offset(settings, output);
  score_log += (logged_round * settings.n_outputs + output) * n_logged_rows;
  const BinnedRows binned = {by_column, (u32)settings.n_rows, entries, entry_starts};
  const i64 last_in_log = log_offset(settings, loop_state, /* tree_slot */ 0) - settings.node_capacity;
  const GrownTree last_tree = {routes, nodes + last_in_log, splits + last_in_log, node_of_row};
  clear_shared(block_counts, 2 * N_EXPONENTS);

  for (int part = TRAINING; part <= last_part; ++part) {
    clear_shared(block_sums, N_METRIC_SUMS * BUCKET_COPIES);
    __syncthreads();
    const bool is_training = part == TRAINING;
    const i64 start = is_training ? 0 : settings.n_train;
    const i64 stop = is_training ? settings.n_train : settings.n_rows;
    for (i64 row = start + thread_in_grid(); row < stop; row += threads_in_grid()) {
      Row inputs = read_inputs(settings, output, row, scores, target, weight, couplings, parameters, smoothing);
      if (adds_last_tree) {
        inputs.score = add_leaf(inputs.score, last_tree, binned, row);
        scores[row] = inputs.score;
      }
      if (is_training) {  // A loss that computes its derivatives from many rows has written them here.
        const float2 given = derivatives[row];
        inputs.gradient = given.x;
        inputs.hessian = given.y;
      }
      float results[FIRST_METRIC_RESULT + N_METRICS];
      evaluate(inputs, results);
#pragma unroll
      for (int metric = 0; metric < N_METRICS; ++metric) {
        add_metric_term(block_sums, metric, results[FIRST_METRIC_RESULT + metric]);
      }
      if (n_logged_rows > 0) log_score(log_marks, score_log, row, inputs.score);
      if (!is_training) continue;
      const float gradient = results[GRADIENT_RESULT];
      const float hessian = results[HESSIAN_RESULT];
      derivatives[row] = make_float2(gradient, hessian);
      count_exponents(block_counts, settings, gradient, hessian, count_draws(settings, draws, row));
    }
    __syncthreads();
    const i64 group = (logged_round * 2 + part) * n_sum_groups + (n_sum_groups == 1 ? 0 : output);
    flush_metric_sums(block_sums, buckets + group * N_METRIC_SUMS);
    __syncthreads();
  }
  flush_exponent_counts(block_counts, exponent_counts + output * 2 * N_EXPONENTS);
}
