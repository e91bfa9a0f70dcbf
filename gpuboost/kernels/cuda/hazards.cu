// Cox's baseline hazards, derivatives and likelihood. `RiskSets` of losses/survival.py is the definition, and explains
// places, steps and events.
//
// The variant gives that file's formulas, as functions of a `Hazard`: `relative_risk`, `first_baseline`, `pull_event`
// and `event_loss`.
//
// Running sums of floats are kept as Fenwick trees. Entry n - 1 of one holds the sum of the last 2^k of the first n
// values, added in pairs, where 2^k is the lowest bit of n. That is the order in which `running_sums` adds.

constexpr int PULL = 0;
constexpr int CURVATURE = 1;

// The sum of the first `count` values.
__device__ inline double sum_first(const double* tree, int count) {
  double total = 0;
  int n_added = 0;
  while (n_added != count) {
    n_added += 0x80000000u >> __clz(count - n_added);
    total += tree[n_added - 1];
  }
  return total;
}

// Builds the next levels of a Fenwick tree in place, from every `stride`-th entry. Each launch has SPAN_PLACES times
// the stride of the one before it.
//
// The grid has any number of blocks. A block takes SPAN_PLACES of those entries at a time.
extern "C" __global__ void add_in_pairs(
    const LoopState* loop_state,
    int n_entries,  // of those that this launch takes
    i64 stride,
    double* tree
) {
  __shared__ double entries[SPAN_PLACES];
  if (!loop_state->new_round) return;
  for (i64 first = (i64)blockIdx.x * SPAN_PLACES; first < n_entries; first += (i64)gridDim.x * SPAN_PLACES) {
    const int length = min(n_entries - first, (i64)SPAN_PLACES);
    for (int index = threadIdx.x; index < length; index += blockDim.x) {
      entries[index] = tree[(first + index + 1) * stride - 1];
    }
    __syncthreads();
#pragma unroll 1
    for (int half = 1; 2 * half <= length; half *= 2) {
#pragma unroll 1
      for (int index = 2 * half * (threadIdx.x + 1) - 1; index < length; index += 2 * half * blockDim.x) {
        entries[index] += entries[index - half];
      }
      __syncthreads();
    }
    for (int index = threadIdx.x; index < length; index += blockDim.x) {
      tree[(first + index + 1) * stride - 1] = entries[index];
    }
  }
}

// The grid has any number of blocks. `highest_key` must start at zero.
extern "C" __global__ void find_highest_score(
    const LoopState* loop_state,
    int n_rows,
    const double* __restrict__ values,  // [row]: the scores
    u64* highest_key
) {
  if (!loop_state->new_round) return;
  u64 highest = 0;
  for (i64 row = thread_in_grid(); row < n_rows; row += threads_in_grid()) {
    highest = max(highest, key_of(values[row]));
  }
  highest = max_of_warp(highest);
  if (lane_in_warp() == 0) atomicMax(highest_key, highest);
}

// The grid has any number of blocks. A thread takes one place at a time.
extern "C" __global__ void list_risks(
    const LoopState* loop_state,
    int n_rows,
    const double* __restrict__ values,     // [row]: the scores
    const u64* __restrict__ highest_key,
    const RiskPlace* __restrict__ places,  // [place]
    double* __restrict__ risks,            // [place]
    double* __restrict__ later_risks       // the weighted risks from the last place to the first
) {
  if (!loop_state->new_round) return;
  for (i64 place = thread_in_grid(); place < n_rows; place += threads_in_grid()) {
    Hazard inputs = {};
    inputs.shifted_score = values[places[place].row] - value_of_key(*highest_key);
    double risk;
    relative_risk(inputs, &risk);
    risks[place] = risk;
    later_risks[n_rows - 1 - place] = risk * places[place].weight;
  }
}

// The grid has any number of blocks. A thread takes one step at a time.
extern "C" __global__ void start_baselines(
    const LoopState* loop_state,
    int n_rows,
    int n_steps,
    const RiskStep* __restrict__ steps,      // [step]
    const double* __restrict__ later_risks,  // as a Fenwick tree
    StepState* __restrict__ step_states      // [step]
) {
  if (!loop_state->new_round) return;
  for (i64 step = thread_in_grid(); step < n_steps; step += threads_in_grid()) {
    Hazard inputs = {};
    inputs.step_weight = steps[step].weight;
    inputs.present_risk = sum_first(later_risks, n_rows - steps[step].first_place);
    inputs.survivors_risk = sum_first(later_risks, n_rows - steps[step].first_survivor);
    StepState state = {};
    state.survivors_risk = inputs.survivors_risk;
    first_baseline(inputs, &state.baselines[0]);
    step_states[step] = state;
  }
}

// Newton's method for tied times. Iteration i reads `baselines[i % 2]`, writes the other, and sums the steps' excess
// pulls in `excesses[i]`. If that sum is small enough, what it has read stands. The sums start at zero, so all later
// iterations then find theirs small enough too.

// Whether an exact sum is at most a positive limit.
__device__ inline bool is_within(const FixedSum& sum, double limit) {
  const double scaled_limit = limit * power_of_two(fixed_point_shift(sum.largest_bits));
  if (scaled_limit >= power_of_two(2 * PART_BITS)) return true;
  const double limit_high = floor(scaled_limit);
  const i64 limit_low = (i64)((scaled_limit - limit_high) * power_of_two(PART_BITS));
  const i64 high = sum.high + (sum.low >> PART_BITS);
  const i64 low = sum.low & ((1ll << PART_BITS) - 1);
  return high < (i64)limit_high || (high == (i64)limit_high && low <= limit_low);
}

__device__ inline bool is_needed(const Newton& newton, const FixedSum* excesses, int iteration) {
  return iteration == 0 || !is_within(excesses[iteration - 1], newton.excess_limit);
}

// Adds each lane's amount to its step's sum. The steps rise with the lanes, so a run of lanes needs only two atomics.
// Every lane of the warp must call it.
__device__ inline void add_to_step(StepState* step_states, int step, int which, i64 amount) {
  const i64 running = sum_up_to_lane(amount);
  const bool starts_run = __shfl_up_sync(ALL_LANES, step, 1) != step;
  const bool ends_run = __shfl_down_sync(ALL_LANES, step, 1) != step || lane_in_warp() == WARP_SIZE - 1;
  const i64 change = (ends_run ? running : 0) - (starts_run ? running - amount : 0);
  if (change != 0) atomicAdd((u64*)&step_states[step].sums[which], (u64)change);
}

// All threads of the grid must call this and the next.
__device__ inline void add_pulls(const Newton& newton, int iteration, const RiskPlace* places, const int* event_places,
                                 const double* risks, StepState* step_states) {
  for (i64 first = warp_in_grid() * WARP_SIZE; first < newton.n_events; first += threads_in_grid()) {
    const i64 event = first + lane_in_warp();
    const int place = event_places[min(event, (i64)newton.n_events - 1)];
    const double weight = event < newton.n_events ? places[place].weight : 0;
    const int step = places[place].n_steps_outlasted;  // An event's own step is the first that it does not outlast.
    Hazard inputs = {};
    inputs.risk = risks[place];
    inputs.baseline = step_states[step].baselines[iteration % 2];
    double terms[2];
    pull_event(inputs, terms);
    add_to_step(step_states, step, PULL, (i64)(terms[PULL] * weight * newton.term_scale));
    add_to_step(step_states, step, CURVATURE, (i64)(terms[CURVATURE] * weight * newton.term_scale));
  }
}

__device__ inline void raise_baselines(const Newton& newton, int iteration, StepState* step_states, double* terms,
                                       FixedSum* excesses) {
  const double term_unit = 1 / newton.term_scale;
  double largest = 0;
  for (i64 step = thread_in_grid(); step < newton.n_steps; step += threads_in_grid()) {
    StepState& state = step_states[step];
    const double baseline = state.baselines[iteration % 2];
    const double survivors_hazard = baseline * state.survivors_risk;
    const double difference = state.sums[PULL] * term_unit - survivors_hazard;
    const double excess = difference > 0 ? difference : 0;
    const double slope = state.sums[CURVATURE] * term_unit + survivors_hazard;
    state.baselines[1 - iteration % 2] = baseline * (1 + excess / slope);
    state.sums[PULL] = 0;
    state.sums[CURVATURE] = 0;
    terms[step] = excess;
    largest = fmax(largest, excess);
  }
  note_largest(excesses + iteration, largest);
}

// The first of an iteration's three launches. The grid has any number of blocks.
extern "C" __global__ void sum_pulls(
    const LoopState* loop_state,
    const Newton newton,
    int iteration,
    const FixedSum* __restrict__ excesses,  // [iteration]
    const RiskPlace* __restrict__ places,   // [place]
    const int* __restrict__ event_places,   // [event]
    const double* __restrict__ risks,       // [place]
    StepState* step_states                  // [step]
) {
  if (!loop_state->new_round || !is_needed(newton, excesses, iteration)) return;
  add_pulls(newton, iteration, places, event_places, risks, step_states);
}

// The second. The grid has any number of blocks.
extern "C" __global__ void correct_baselines(
    const LoopState* loop_state,
    const Newton newton,
    int iteration,
    StepState* step_states,  // [step]
    double* terms,           // [step]
    FixedSum* excesses       // [iteration]
) {
  if (!loop_state->new_round || !is_needed(newton, excesses, iteration)) return;
  raise_baselines(newton, iteration, step_states, terms, excesses);
}

// The third. The grid has any number of blocks.
extern "C" __global__ void sum_excess(
    const LoopState* loop_state,
    const Newton newton,
    int iteration,
    const double* terms,  // [step]
    FixedSum* excesses    // [iteration]
) {
  if (!loop_state->new_round || !is_needed(newton, excesses, iteration)) return;
  add_terms(excesses + iteration, terms, newton.n_steps);
}

// Runs the iterations from `iteration` on. They are seldom needed, and would otherwise take three launches each in
// every round. Leaves the number of the baseline that stands in `final_side`.
//
// The grid is one block.
extern "C" __global__ void __launch_bounds__(512, 1) finish_iterations(
    const LoopState* loop_state,
    const Newton newton,
    int iteration,
    const RiskPlace* __restrict__ places,  // [place]
    const int* __restrict__ event_places,  // [event]
    const double* __restrict__ risks,      // [place]
    StepState* step_states,                // [step]
    double* terms,                         // [step]
    FixedSum* excesses,                    // [iteration]
    int* final_side
) {
  if (!loop_state->new_round) return;
  for (; iteration < newton.most_iterations && is_needed(newton, excesses, iteration); ++iteration) {
    add_pulls(newton, iteration, places, event_places, risks, step_states);
    __syncthreads();
    raise_baselines(newton, iteration, step_states, terms, excesses);
    __syncthreads();
    add_terms(excesses + iteration, terms, newton.n_steps);
    __syncthreads();
  }
  if (threadIdx.x != 0) return;
  int n_corrections = 0;
  while (n_corrections < newton.most_iterations && !is_within(excesses[n_corrections], newton.excess_limit)) {
    ++n_corrections;
  }
  *final_side = n_corrections % 2;
}

// Lists the baselines that stand.
//
// The grid has any number of blocks. A thread takes one step at a time.
extern "C" __global__ void settle_baselines(
    const LoopState* loop_state,
    int n_steps,
    const StepState* __restrict__ step_states,  // [step]
    const int* __restrict__ final_side,
    double* __restrict__ baselines,             // [step]
    double* __restrict__ earlier_baselines      // [step]: the same, to become a Fenwick tree
) {
  if (!loop_state->new_round) return;
  for (i64 step = thread_in_grid(); step < n_steps; step += threads_in_grid()) {
    const double baseline = step_states[step].baselines[*final_side];
    baselines[step] = baseline;
    earlier_baselines[step] = baseline;
  }
}

// The grid has any number of blocks. A thread takes one place at a time.
extern "C" __global__ void derive_hazards(
    const LoopState* loop_state,
    int n_rows,
    const RiskPlace* __restrict__ places,          // [place]
    const double* __restrict__ risks,              // [place]
    const double* __restrict__ baselines,          // [step]
    const double* __restrict__ earlier_baselines,  // as a Fenwick tree
    float2* __restrict__ derivatives               // [row]
) {
  if (!loop_state->new_round) return;
  for (i64 index = thread_in_grid(); index < n_rows; index += threads_in_grid()) {
    const RiskPlace place = places[index];
    double terms[2] = {0, 0};
    if (place.has_event) {
      Hazard inputs = {};
      inputs.risk = risks[index];
      inputs.baseline = baselines[place.n_steps_outlasted];
      pull_event(inputs, terms);
    }
    const double outlasted_hazard = risks[index] * sum_first(earlier_baselines, place.n_steps_outlasted);
    const double gradient = place.weight * (outlasted_hazard - terms[PULL]);
    const double hessian = place.weight * (outlasted_hazard + terms[CURVATURE]);
    derivatives[place.row] = make_float2(gradient, hessian);
  }
}

// Lists the loss's terms of the events and those of the steps' survivors. There are no more steps than events, and
// zeros fill up their list.
//
// The grid has any number of blocks. A thread takes one event and the step of that number at a time.
extern "C" __global__ void list_likelihood_terms(
    const LoopState* loop_state,
    const Newton newton,
    const RiskPlace* __restrict__ places,       // [place]
    const int* __restrict__ event_places,       // [event]
    const double* __restrict__ risks,           // [place]
    const double* __restrict__ baselines,       // [step]
    const StepState* __restrict__ step_states,  // [step]
    double* __restrict__ terms,                 // [events or survivors][event]
    FixedSum* sums                              // [events or survivors]
) {
  if (!loop_state->new_round) return;
  double largest_of_events = 0;
  double largest_of_survivors = 0;
  for (i64 index = thread_in_grid(); index < newton.n_events; index += threads_in_grid()) {
    const int place = event_places[index];
    Hazard inputs = {};
    inputs.risk = risks[place];
    inputs.baseline = baselines[places[place].n_steps_outlasted];
    double loss;
    event_loss(inputs, &loss);
    const double of_event = places[place].weight * loss;
    const double of_survivors = index < newton.n_steps ? baselines[index] * step_states[index].survivors_risk : 0;
    terms[index] = of_event;
    terms[newton.n_events + index] = of_survivors;
    largest_of_events = fmax(largest_of_events, fabs(of_event));
    largest_of_survivors = fmax(largest_of_survivors, fabs(of_survivors));
  }
  note_largest(sums, largest_of_events);
  note_largest(sums + 1, largest_of_survivors);
}
