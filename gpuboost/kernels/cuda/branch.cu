// A step down a fitted tree. `Feature` is float or double, and `Branch` matches it.

__device__ inline bool goes_right(const Branch& branch, const u32* sets, Feature value) {
  if (value != value) return !(branch.rule & MISSING_LEFT);
  if (branch.rule >> 1) return !has_member(sets + (i64)(branch.rule >> 1) * SET_WORDS, (u8)(int)value);
  return value > branch.threshold;
}
