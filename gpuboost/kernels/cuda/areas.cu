// The terms of the area under the ROC curve. `area_under_curve` of engine/metrics.py is the definition.
//
// The variant gives `exponential`, a formula of one `Argument`.

__device__ inline double exponential_of(double x) {
  double result;
  exponential(Argument{x}, &result);
  return result;
}

// What the softmax needs of all of a row's scores.
//
// The grid has any number of blocks. A thread takes one row at a time.
extern "C" __global__ void sum_exponentials(
    const Settings settings,
    const LoopState* loop_state,
    int first_row,
    int n_rows,
    const double* __restrict__ scores,  // [output][row of the fit]
    double* __restrict__ max_scores,    // [row]
    double* __restrict__ denominators   // [row]
) {
  if (!loop_state->new_round) return;
  for (i64 row = thread_in_grid(); row < n_rows; row += threads_in_grid()) {
    const double* own_scores = scores + first_row + row;
    double max_score = own_scores[0];
    for (i64 output = 1; output < settings.n_outputs; ++output) {
      max_score = fmax(max_score, own_scores[output * settings.n_rows]);
    }
    double denominator = 0;
#pragma unroll 1
    for (i64 output = 0; output < settings.n_outputs; ++output) {
      denominator += exponential_of(own_scores[output * settings.n_rows] - max_score);
    }
    max_scores[row] = max_score;
    denominators[row] = denominator;
  }
}

// With several outputs, sets one class against the rest.
//
// The grid has any number of blocks. A thread takes one row at a time.
extern "C" __global__ void single_out_class(
    const Settings settings,
    const LoopState* loop_state,
    int first_row,
    int n_rows,
    int positive_class,
    const double* __restrict__ scores,        // [output][row of the fit]
    const double* __restrict__ max_scores,    // [row]
    const double* __restrict__ denominators,  // [row]
    const int* __restrict__ classes,          // [row]
    const i64* __restrict__ whole_weights,    // [row]
    double* __restrict__ probabilities,       // [row]: of that class
    i64* __restrict__ negative_weights        // [row]: 0 for a row of that class
) {
  if (!loop_state->new_round) return;
  scores += (i64)positive_class * settings.n_rows + first_row;
  for (i64 row = thread_in_grid(); row < n_rows; row += threads_in_grid()) {
    probabilities[row] = exponential_of(scores[row] - max_scores[row]) / denominators[row];
    negative_weights[row] = classes[row] == positive_class ? 0 : whole_weights[row];
  }
}

// A positive row's term is its weight times its half wins: two for each unit of negative weight below it, and one for
// each that is tied with it.
//
// The grid has any number of blocks. A thread takes one place at a time.
extern "C" __global__ void list_area_terms(
    const LoopState* loop_state,
    int n_rows,
    int positive_class,
    const u64* __restrict__ keys,           // [place], rising
    const int* __restrict__ rows,           // [place]
    const int* __restrict__ classes,        // [row]
    const i64* __restrict__ whole_weights,  // [row]
    const i64* __restrict__ span_sums,      // These two are the prefix sums of the negative rows' weights.
    const i64* __restrict__ place_sums,
    double* __restrict__ terms,             // [place]
    FixedSum* sums                          // one
) {
  if (!loop_state->new_round) return;
  double largest = 0;
  for (i64 place = thread_in_grid(); place < n_rows; place += threads_in_grid()) {
    const int row = rows[place];
    double term = 0;
    if (classes[row] == positive_class) {
      const Range ties = find_ties(keys, {0, n_rows}, place);
      const i64 below = sum_before(span_sums, place_sums, ties.start);
      const i64 up_to = sum_before(span_sums, place_sums, ties.stop);
      term = (double)(below + up_to) * (double)whole_weights[row];
    }
    terms[place] = term;
    largest = fmax(largest, term);
  }
  note_largest(sums, largest);
}
