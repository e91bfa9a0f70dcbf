// Reading a feature's code in a binned row, whether a pack or an entry holds it. kernels/packing.py explains packs, and
// kernels/binned.py entries. A feature's bins are counted from 0 here, with the one for missing values last.

struct BinnedRows {
  const u8* by_column;      // [pack][row]
  u32 n_rows;
  const int* entries;       // [entry]
  const i64* entry_starts;  // [row and one more]
};

// A digit of a pack's byte, without a division. `reciprocal` is 2^16 / (stride * radix), rounded up. So the product's
// low half is the fraction of byte / (stride * radix), and it is too large by less than a unit of the byte is worth.
__device__ inline int digit_of(int byte, int reciprocal, int radix) {
  const int fraction = byte * reciprocal & 0xffff;
  return fraction * radix >> 16;
}

// The first of the rising `values` from `start` up to `stop` that is at least `wanted`, or `stop`.
__device__ inline i64 find_first_at_least(const int* values, i64 start, i64 stop, int wanted) {
#pragma unroll 1
  while (start < stop) {
    const i64 middle = (start + stop) >> 1;
    if (values[middle] < wanted) {
      start = middle + 1;
    } else {
      stop = middle;
    }
  }
  return start;
}

__device__ inline bool is_sparse(const Locator& locator) { return locator.reciprocal == 0; }

__device__ inline int find_sparse_bin(const BinnedRows& rows, const Locator& locator, i64 row) {
  const i64 stop = rows.entry_starts[row + 1];
  const i64 entry = find_first_at_least(rows.entries, rows.entry_starts[row], stop, locator.start);
  if (entry == stop) return locator.common_bin;
  const int bin = rows.entries[entry] - locator.start;
  return bin <= locator.n_value_bins ? bin : locator.common_bin;
}

// What a row has stored for a feature: its pack's byte, or a sparse feature's bin. `decode` is a step of its own, so
// that a thread can start the loads of several rows before it waits for any.
template <bool MAY_BE_SPARSE>
__device__ inline int load_stored(const BinnedRows& rows, const Locator& locator, i64 row) {
  if (MAY_BE_SPARSE && is_sparse(locator)) return find_sparse_bin(rows, locator, row);
  return rows.by_column[(u64)(u32)locator.start * rows.n_rows + row];
}

template <bool MAY_BE_SPARSE>
__device__ inline int decode(const Locator& locator, int stored) {
  const bool is_bin = MAY_BE_SPARSE && is_sparse(locator);
  const int bin = is_bin ? stored : digit_of(stored, locator.reciprocal, locator.n_value_bins + 1);
  return bin == locator.n_value_bins ? MISSING_BIN : bin;
}

template <bool MAY_BE_SPARSE>
__device__ inline int read_code(const BinnedRows& rows, const Locator& locator, i64 row) {
  return decode<MAY_BE_SPARSE>(locator, load_stored<MAY_BE_SPARSE>(rows, locator, row));
}
