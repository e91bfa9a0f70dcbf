// What the searches for thresholds and for subsets share. CHANNELS is 2 when the count serves as the hessian.

struct Sums {
  int count;
  i64 gradient, hessian;
};

__device__ inline Sums operator+(const Sums& a, const Sums& b) {
  return {a.count + b.count, a.gradient + b.gradient, a.hessian + b.hessian};
}

__device__ inline Sums operator-(const Sums& a, const Sums& b) {
  return {a.count - b.count, a.gradient - b.gradient, a.hessian - b.hessian};
}

__device__ inline Sums load_cell(const i64* cell) {
  return {(int)cell[0], cell[PLANE], cell[CHANNELS == 3 ? 2 * PLANE : 0]};
}

struct Rules {
  double hessian_unit, l2;
  i64 min_hessian;
  int min_count;
};

// The split's rank if it is allowed and could beat `best`, else −1.
__device__ inline double rank_split(const Sums& left, const Sums& total, const Rules& rules, double best) {
  const Sums right = total - left;
  if (min(left.count, right.count) < rules.min_count || min(left.hessian, right.hessian) < rules.min_hessian) return -1;
  const double left_hessian = left.hessian * rules.hessian_unit + rules.l2;
  const double right_hessian = right.hessian * rules.hessian_unit + rules.l2;
  const double gap = left.gradient * right_hessian - right.gradient * left_hessian;
  if (gap * gap < best * (1 - 0x1p-40) * (left_hessian * right_hessian)) return -1;  // saves a division
  return gap * gap / (left_hessian * right_hessian);
}

__device__ inline Rules read_rules(const Settings& settings, const Growth& growth) {
  return {1 / growth.hessian_scale, settings.l2, growth.min_hessian, settings.min_samples_leaf};
}

// Whether a node may split on the column at a position of its histogram.
__device__ inline bool may_use(const Settings& settings, const Node& node, int position) {
  return position < settings.tree_features &&
         (settings.node_features == settings.tree_features ||
          shuffle(node.path, position, settings.tree_features) < settings.node_features);
}
