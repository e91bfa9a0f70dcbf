// Bounds in float32 on an unconstrained split's score. Most cards run float64, and conversions from 64 bits, at 1/32 or
// 1/64 of float32's rate. So only a split whose upper bound reaches every lower bound so far is scored in float64.
//
// With a and b for the children's shares of their two hessians with L2, the score is (gl * b - gr * a)^2 / (a * b).
// Let u = 2^-24 be the relative error of one rounding, and M = |gl * b| + |gr * a|.
// - A converted sum is off by at most 2u. So a share is off by 5u, each product by 8u, and their difference by 9u * M.
// - The margin is 32u * M, which leaves 23u * M. Since M is at least the difference, its square moves by 46u or more.
// - That covers the divisor's 12u, the 4u of the last steps, and the far smaller errors of the score in float64.
// - Sums are whole numbers below 2^53, and an allowed child's hessian is at least 1. So a share is at least 2^-55, and
//   a term of it that underflows is negligible. Nothing else can leave float32's range before the last product, where
//   zero and infinity keep the bounds in order.

constexpr float SCORE_MARGIN = 0x1p-19f;

struct ScoreBounds {
  float lower;
  float upper;  // below zero if the split is not allowed
};

// A child's share is its scaled hessian times `per_hessian`, plus `of_l2`.
struct HessianShares {
  float per_hessian;
  float of_l2;
};

__device__ inline HessianShares share_hessians(const Sums& total, const SplitRules& rules) {
  const double per_unit = 1 / (total.hessian * rules.hessian_unit + 2 * rules.l2);
  return {(float)(rules.hessian_unit * per_unit), (float)(rules.l2 * per_unit)};
}

// By two conversions from 32 bits. The high part converts exactly, and the low one is no larger than the whole.
__device__ inline float sum_to_float(i64 sum) {
  const int low = (int)sum;
  const int high = (int)((sum - low) >> 32);
  return (float)high * 0x1p32f + (float)low;
}

__device__ inline ScoreBounds bound_score(const Sums& left, const Sums& total, const SplitRules& rules,
                                          const HessianShares& shares) {
  const Sums right = total - left;
  if (!children_are_large_enough(left, right, rules)) return {0, -1};
  const float left_share = sum_to_float(left.hessian) * shares.per_hessian + shares.of_l2;
  const float right_share = sum_to_float(right.hessian) * shares.per_hessian + shares.of_l2;
  const float left_term = sum_to_float(left.gradient) * right_share;
  const float right_term = sum_to_float(right.gradient) * left_share;
  const float imbalance = fabsf(left_term - right_term);
  const float margin = (fabsf(left_term) + fabsf(right_term)) * SCORE_MARGIN;
  const float least = fmaxf(imbalance - margin, 0);
  const float most = imbalance + margin;
  const float factor = 1 / (left_share * right_share);
  return {least * factor * least, most * factor * most};
}
