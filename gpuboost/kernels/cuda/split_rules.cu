// The scalar rules of a tree: what a leaf is worth, how a split is scored, which splits are allowed, and which way a
// row goes. This is the twin of kernels/split_rules.py, which has the same functions and derives their formulas.
//
// Nothing here knows about threads. A rule that needs a variant's constant or type takes it as a template parameter,
// so that any file can use this one.

constexpr double NO_SPLIT = -1.0;  // the score of a split that is not allowed

// What scoring needs to know of the fit, the tree, the node and the feature. `read_rules` in searching.cu fills it in.
struct SplitRules {
  double hessian_unit;  // what 1 in a scaled sum of hessians stands for
  double l2;
  i64 min_hessian;  // scaled
  int min_samples_leaf;
  int first_feature;  // as `first_in_ties` gives it
  bool centres_thresholds;
  // Only constrained splits read the rest.
  double gradient_unit;
  double l1;
  double lower;  // the node's bounds on its step
  double upper;
  int monotone;  // the feature's direction: -1, 0 or 1
};

// The step that minimises the loss's quadratic model. L1 moves the gradient towards zero, and `hessian` includes L2.
__device__ inline double newton_step(double gradient, double hessian, double l1) {
  const double shrunken_gradient = gradient - fmin(fmax(gradient, -l1), l1);
  return (0.0 - shrunken_gradient) / hessian;  // A plain minus sign would turn 0 into -0.
}

// It compares, because fmin and fmax could turn 0 into -0.
__device__ inline double clip_step(double step, double lower, double upper) {
  const double raised = lower > step ? lower : step;
  return upper < raised ? upper : raised;
}

// A node's Newton step within its parent's bounds, before the learning rate. Without a hessian the step is 0.
__device__ inline double leaf_step(const Node& node, const Node& parent, const Settings& settings,
                                   const TreeState& tree_state) {
  const double gradient = node.gradient / tree_state.gradient_scale;
  const double step = newton_step(gradient, node.sum_hessians + settings.l2, settings.l1);
  return clip_step(node.hessian > 0 ? step : 0, parent.lower, parent.upper);
}

// Children inherit their parent's bounds. On a monotone feature the middle of their two steps also parts them, so no
// leaf below one can cross a leaf below the other. Missing values have no place in that order.
__device__ inline void bound_children(const Node& parent, Node& left, Node& right, const Split& split, int monotone) {
  const bool parts_off_missing = split.bin == LAST_VALUE_BIN;
  const double left_step = clip_step(left.value, parent.lower, parent.upper);
  const double right_step = clip_step(right.value, parent.lower, parent.upper);
  const double middle = 0.5 * left_step + 0.5 * right_step;
  const bool must_rise = monotone > 0 && !parts_off_missing;
  const bool must_fall = monotone < 0 && !parts_off_missing;
  left.lower = must_fall ? middle : parent.lower;
  right.lower = must_rise ? middle : parent.lower;
  left.upper = must_rise ? middle : parent.upper;
  right.upper = must_fall ? middle : parent.upper;
}

__device__ inline bool children_are_large_enough(const Sums& left, const Sums& right, const SplitRules& rules) {
  return min(left.n_rows, right.n_rows) >= rules.min_samples_leaf &&
         min(left.hessian, right.hessian) >= rules.min_hessian;
}

// Twice what the best allowed step takes off the loss of the rows with these sums. `step` receives that step.
__device__ inline double loss_reduction(const Sums& sums, const SplitRules& rules, double& step) {
  const double gradient = sums.gradient * rules.gradient_unit;
  const double hessian = sums.hessian * rules.hessian_unit + rules.l2;
  step = clip_step(newton_step(gradient, hessian, rules.l1), rules.lower, rules.upper);
  return -((2 * gradient + hessian * step) * step + 2 * rules.l1 * fabs(step));
}

// What orders a node's splits as their gains do, or NO_SPLIT if this one is not allowed. One that is sure to score
// less than `score_to_reach` may also get NO_SPLIT. One that `parts_off_missing` is monotone whatever its steps.
//
// A constrained split's score is its gain. Any other's is (gl * hr - gr * hl)^2 / (hl * hr), with L2 in both hessians.
template <bool IS_CONSTRAINED>
__device__ inline double split_score(const Sums& left, const Sums& total, const SplitRules& rules,
                                     double score_to_reach, bool parts_off_missing) {
  const Sums right = total - left;
  if (!children_are_large_enough(left, right, rules)) return NO_SPLIT;

  if (IS_CONSTRAINED) {
    double left_step;
    double right_step;
    double parent_step;
    const double of_children = loss_reduction(left, rules, left_step) + loss_reduction(right, rules, right_step);
    const bool breaks_monotony = rules.monotone * (right_step - left_step) < 0;
    if (breaks_monotony && !parts_off_missing) return NO_SPLIT;
    return of_children - loss_reduction(total, rules, parent_step);
  }

  const double left_hessian = left.hessian * rules.hessian_unit + rules.l2;
  const double right_hessian = right.hessian * rules.hessian_unit + rules.l2;
  const double imbalance = left.gradient * right_hessian - right.gradient * left_hessian;
  const double numerator = imbalance * imbalance;
  const double denominator = left_hessian * right_hessian;
  // Division is slow, and most splits lose. The margin is far wider than rounding, so no winner or tie is passed over.
  constexpr double NEARLY_ONE = 1 - 0x1p-40;
  const bool is_sure_to_lose = numerator < score_to_reach * NEARLY_ONE * denominator;
  if (is_sure_to_lose) return NO_SPLIT;
  return numerator / denominator;
}

// From a split's score, the usual gain gl^2 / (hl + l2) + gr^2 / (hr + l2) - g^2 / (h + l2), which compares across
// nodes. split_rules.py has the derivation.
__device__ inline double split_gain(double score, const Node& node, const Settings& settings,
                                    const TreeState& tree_state) {
  if (settings.constrained) return score;
  const double gradient = node.gradient;
  const double scale = tree_state.gradient_scale;
  const double cost_of_second_leaf = gradient * gradient * settings.l2 / (node.sum_hessians + settings.l2);
  return (score - cost_of_second_leaf) / (node.sum_hessians + 2 * settings.l2) / (scale * scale);
}

// The feature that wins any tie at a node. In boosting it is the lowest, and a forest's node draws it.
__device__ inline int first_in_ties(const Settings& settings, const Node& node) {
  return settings.is_forest ? ((u64)(u32)node.path_hash * (u32)settings.n_features) >> 32 : 0;
}

// The lower rank wins a tie. The features rise from the first one, and those below it come last.
__device__ inline int tie_rank(int feature, int first_feature) {
  constexpr int AFTER_ALL_FEATURES = 1 << 30;
  return (u32)feature < (u32)first_feature ? feature + AFTER_ALL_FEATURES : feature;
}

// The higher score wins, and then the lower `tie_rank`. Within a feature the searches keep the first of equal scores.
__device__ inline bool is_better_split(double score, int rank, double other_score, int other_rank) {
  return score > other_score || (score == other_score && rank < other_rank);
}

// A forest's best threshold lies in the middle of the bins that are empty between its two sides.
__device__ inline int centre_threshold(int last_left_bin, int first_right_bin) {
  return (last_left_bin + first_right_bin) / 2;
}

// If a node's training rows have no missing value of its feature, later ones follow the larger child.
__device__ inline bool missing_goes_left(int left_count, int total_count) { return 2ll * left_count >= total_count; }

// A categorical split cuts the categories' order by this key. It is a category's ratio of gradient to hessian less the
// node's own, shrunk towards zero as if the category had `category_smoothing` more average rows.
__device__ inline double category_order_key(const Sums& category, const Sums& total, const Settings& settings) {
  const double node_ratio = (double)total.gradient / total.hessian;
  const double centred_gradient = category.gradient - category.hessian * node_ratio;
  const double mean_hessian = (double)total.hessian / total.n_rows;
  const double prior_hessian = mean_hessian * settings.category_smoothing + 1;  // The 1 rules out 0 / 0.
  return centred_gradient / (category.hessian + prior_hessian);
}

// Whether a split of a node's categories leaves `min_samples_group` rows on each side, or need not. A small group can
// be picked to fit noise. But with few categories there is little choice: one is set apart.
__device__ inline bool groups_are_large_enough(int n_categories, const Sums& left, const Sums& total,
                                               const Settings& settings) {
  const int smaller_count = min(left.n_rows, total.n_rows - left.n_rows);
  return n_categories <= FEW_CATEGORIES || smaller_count >= settings.min_samples_group;
}

// What comes off a categorical split's score, since ordering many categories finds a gain even in pure noise.
template <bool IS_CONSTRAINED>
__device__ inline double category_penalty(int n_categories, const Sums& total, const SplitRules& rules,
                                          const Settings& settings, const TreeState& tree_state) {
  const double score_per_gain = IS_CONSTRAINED ? 1 : total.hessian * rules.hessian_unit + 2 * rules.l2;
  const double noise_score = tree_state.noise * score_per_gain;
  return max(n_categories - 2, 0) * settings.category_penalty * noise_score;
}

// Whether one interaction set has a feature and those of all splits above a node. `nodes` and `splits` are the tree's,
// and `interaction_sets` is [feature][word], with a bit for each set that has the feature.
__device__ inline bool may_interact(const Settings& settings, const Node* nodes, const Split* splits,
                                    const u32* interaction_sets, int node, int feature) {
  u32 allowing_sets = settings.interaction_words == 0 ? 1 : 0;
#pragma unroll 1
  for (int word = 0; word < settings.interaction_words; ++word) {
    u32 shared_sets = interaction_sets[(i64)feature * settings.interaction_words + word];
    for (int above = nodes[node].parent; shared_sets != 0 && above >= ROOT; above = nodes[above].parent) {
      shared_sets &= interaction_sets[(i64)splits[above].feature * settings.interaction_words + word];
    }
    allowing_sets |= shared_sets;
  }
  return allowing_sets != 0;
}

// Whether a node's draw gets as far as the feature that the round drew at `draw_position`. It takes the first
// `node_features` of those that `may_interact` allows, so the node may split on a feature for which both rules hold.
__device__ inline bool is_within_draw(const Settings& settings, const Node& node, int draw_position) {
  const bool is_drawn_for_tree = draw_position < settings.tree_features;
  if (!is_drawn_for_tree) return false;
  if (settings.node_features == settings.tree_features) return true;
  const int place = shuffle(node.path_hash, draw_position, settings.tree_features);
  return place < settings.node_features + node.n_passed_over;
}

// Whether each feature offers this node one random split, and not its best.
__device__ inline bool has_random_splits(const Settings& settings, const Node& node) {
  if (settings.random_node_limit == 0) return false;
  return derive_key(node.path_hash, RANDOM_NODE, 0) < settings.random_node_limit;
}

// Which of its `n_cuts` cuts a feature offers a node with random splits, counted from 0. Without any, it is 0.
__device__ inline int draw_cut(const Node& node, int feature, int n_cuts) {
  return derive_key(node.path_hash, RANDOM_CUT, feature) % (u32)max(n_cuts, 1);
}

// The bin after which a numeric feature offers its random split, given the node's outermost occupied value bins. It may
// be empty. A cut after the last one parts off the missing values, and so counts only if there are some.
__device__ inline int draw_threshold(const Node& node, int feature, int first_bin, int last_bin, bool has_missing) {
  const int n_cuts = last_bin - first_bin + (has_missing ? 1 : 0);
  return first_bin + draw_cut(node, feature, n_cuts);
}

// The way of a row with this bin at a growing tree's node. Only a categorical split reads more than its route.
__device__ inline bool bin_goes_left(const Route& route, const Split& split, int bin) {
  // No threshold reaches MISSING_BIN. These operators do not branch, as && and || would.
  const bool passes_threshold = (bin <= route.bin) | ((bin == MISSING_BIN) & (route.missing_left != 0));
  return route.categorical ? has_member(split.left_bins, bin) : passes_threshold;
}

// The way of a row with this value at a fitted tree's node. records.py's BRANCH explains `rule`, and `sets` is
// [category set][word].
template <class BranchType, class Float>
__device__ inline bool value_goes_left(const BranchType& branch, const u32* sets, Float value) {
  if (is_nan(value)) return branch.rule & MISSING_LEFT;
  const u32 category_set = branch.rule >> 1;
  if (category_set != 0) {
    const u8 category = (u8)(int)value;
    return has_member(sets + (i64)category_set * SET_WORDS, category);
  }
  return !(value > branch.threshold);
}
