// Randomness as a 32-bit hash. This is the twin of exact/hashing.py, and has the same functions.

// Scrambles a word, so that each bit of the result depends on all of its bits.
__device__ inline u32 mix(u32 word) {
  word = (word ^ (word >> 16)) * 0x21f0aaadu;
  word = (word ^ (word >> 15)) * 0x735a2d97u;
  return word ^ (word >> 15);
}

// The hash of a value under a key. The added constant is there because `mix` leaves 0 as it is.
__device__ inline u32 combine(u32 key, u32 value) { return mix(mix(value + 0x9e3779b9u) ^ key); }

// The key for one purpose, such as ROW_SAMPLE, in the round or tree of that number.
__device__ inline u32 derive_key(u32 seed, u32 purpose, u32 number) {
  return combine(combine(mix(seed), purpose), number);
}

// One step of `shuffle`, which is its own inverse. It pairs off all indices, and both of a pair take the same coin from
// the larger one's hash.
__device__ inline u32 swap_or_not(u32 step_key, u32 index, u32 size) {
  const u32 partner = (step_key % size + size - index) % size;
  const bool swaps = combine(step_key, 2 * max(index, partner)) % 2 == 1;
  return swaps ? partner : index;
}

// Where a keyed permutation of 0 to size - 1 sends `index`.
__device__ inline u32 shuffle(u32 key, u32 index, u32 size) {
#pragma unroll 1
  for (int step = 0; step < SHUFFLE_STEPS; ++step) {
    index = swap_or_not(combine(key, step), index, size);
  }
  return (index + key % size) % size;
}

// The index that `shuffle` sends to `place`.
__device__ inline u32 unshuffle(u32 key, u32 place, u32 size) {
  u32 index = (place + size - key % size) % size;
#pragma unroll 1
  for (int step = SHUFFLE_STEPS - 1; step >= 0; --step) {
    index = swap_or_not(combine(key, step), index, size);
  }
  return index;
}
