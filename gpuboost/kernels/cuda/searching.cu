// What the searches for thresholds and for subsets share: reading a histogram's cells, and a node's rules.
//
// The variant sets CHANNELS, which is 2 when the count serves as the hessian and otherwise 3, and CONSTRAINED, which
// is Settings.constrained.

// `cell` points into a tile's first plane.
__device__ inline Sums load_cell(const i64* cell) {
  constexpr int CHANNEL_WITH_HESSIAN = CHANNELS == 3 ? HESSIAN_CHANNEL : COUNT_CHANNEL;
  const int count = cell[COUNT_CHANNEL * PLANE_CELLS];
  return {count, cell[GRADIENT_CHANNEL * PLANE_CELLS], cell[CHANNEL_WITH_HESSIAN * PLANE_CELLS]};
}

__device__ inline void store_cell(i64* cell, const Sums& sums) {
  cell[COUNT_CHANNEL * PLANE_CELLS] = sums.n_rows;
  cell[GRADIENT_CHANNEL * PLANE_CELLS] = sums.gradient;
  if (CHANNELS == 3) cell[HESSIAN_CHANNEL * PLANE_CELLS] = sums.hessian;
}

__device__ inline SplitRules read_rules(const Settings& settings, const TreeState& tree_state, const Node& node,
                                        int monotone) {
  SplitRules rules;
  rules.hessian_unit = 1 / tree_state.hessian_scale;
  rules.l2 = settings.l2;
  rules.min_hessian = tree_state.min_hessian;
  rules.min_samples_leaf = settings.min_samples_leaf;
  rules.gradient_unit = 1 / tree_state.gradient_scale;
  rules.l1 = settings.l1;
  rules.lower = node.lower;
  rules.upper = node.upper;
  rules.monotone = monotone;
  return rules;
}
