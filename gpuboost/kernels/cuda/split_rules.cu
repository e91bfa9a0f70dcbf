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
  double gradient_unit, l1, lower, upper;  // for CONSTRAINED splits only
  int direction;
};

__device__ inline Rules read_rules(const Settings& settings, const TreeState& tree_state, const Node& node, int direction) {
  return {1 / tree_state.hessian_scale,  settings.l2, tree_state.min_hessian, settings.min_samples_leaf,
          1 / tree_state.gradient_scale, settings.l1, node.lower,         node.upper, direction};
}

// Twice what the best allowed step takes off the loss.
__device__ inline double quality(const Sums& sums, const Rules& rules, double& step) {
  const double gradient = sums.gradient * rules.gradient_unit, weight = sums.hessian * rules.hessian_unit + rules.l2;
  step = fmin(fmax(newton_step(gradient, weight, rules.l1), rules.lower), rules.upper);
  return -((2 * gradient + weight * step) * step + 2 * rules.l1 * fabs(step));
}

// The split's rank if it is allowed and could beat `best`, else -1.
__device__ inline double rank_split(const Sums& left, const Sums& total, const Rules& rules, double best) {
  const Sums right = total - left;
  if (min(left.count, right.count) < rules.min_count || min(left.hessian, right.hessian) < rules.min_hessian) return -1;
  if (CONSTRAINED) {
    double left_step, right_step, own_step;
    const double children = quality(left, rules, left_step) + quality(right, rules, right_step);
    return rules.direction * (right_step - left_step) < 0 ? -1 : children - quality(total, rules, own_step);
  }
  const double left_hessian = left.hessian * rules.hessian_unit + rules.l2;
  const double right_hessian = right.hessian * rules.hessian_unit + rules.l2;
  const double gap = left.gradient * right_hessian - right.gradient * left_hessian;
  if (gap * gap < best * (1 - 0x1p-40) * (left_hessian * right_hessian)) return -1;  // saves a division
  return gap * gap / (left_hessian * right_hessian);
}

// Whether a node may split on the feature at a position of its histogram.
__device__ inline bool may_use(const Settings& settings, const Node* nodes, const Split* splits, const u32* interaction_sets,
                               int node, int position, int feature) {
  if (position >= settings.tree_features) return false;
  u32 found = !settings.interaction_words;
#pragma unroll 1
  for (int word = 0; word < settings.interaction_words; ++word) {
    u32 shared = interaction_sets[(i64)feature * settings.interaction_words + word];
    for (int above = nodes[node].parent; above >= 0; above = nodes[above].parent)
      shared &= interaction_sets[(i64)splits[above].feature * settings.interaction_words + word];
    found |= shared;
  }
  return found && (settings.node_features == settings.tree_features ||
                   shuffle(nodes[node].path, position, settings.tree_features) < settings.node_features);
}
