// The shuffle of all features whose first `tree_features` a round draws. A round that has them all shuffles none.

__device__ inline u32 feature_key(const Settings& settings, const LoopState* loop_state) {
  return derive_key(settings.seed, TREE_FEATURES, current_round(settings, loop_state));
}

__device__ inline int find_drawn_feature(const Settings& settings, u32 round_key, int draw_position) {
  if (settings.tree_features == settings.n_features) return draw_position;
  return shuffle(round_key, draw_position, settings.n_features);
}

__device__ inline int find_draw_position(const Settings& settings, u32 round_key, int feature) {
  if (settings.tree_features == settings.n_features) return feature;
  return unshuffle(round_key, feature, settings.n_features);
}
