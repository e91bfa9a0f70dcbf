// Copying rows of a matrix with any strides into a contiguous one. CuPy could do this, but it compiles a kernel for
// each new layout, and this one serves them all. The same goes for the other kinds of copy in this file.

// A cell is `cell_words` words of 32 bits, and the strides count such words.
//
// The grid has any number of blocks. A thread takes one cell of the target at a time.
extern "C" __global__ void gather_rows(
    const u32* __restrict__ source,
    i64 row_stride,
    i64 column_stride,
    int cell_words,
    const int* __restrict__ rows,  // [n_rows]: the source's rows to copy. Null stands for 0, 1, 2 and so on.
    i64 n_rows,
    i64 n_columns,
    u32* __restrict__ target       // [n_rows][n_columns][cell_words]
) {
  for (i64 cell = thread_in_grid(); cell < n_rows * n_columns; cell += threads_in_grid()) {
    const i64 target_row = cell / n_columns;
    const i64 column = cell % n_columns;
    const i64 source_row = rows ? rows[target_row] : target_row;
    const u32* words = source + source_row * row_stride + column * column_stride;
#pragma unroll 1
    for (int word = 0; word < cell_words; ++word) {
      target[cell * cell_words + word] = words[word];
    }
  }
}

// Copies some rows of a binned matrix's packs.
//
// The grid has any number of blocks. A thread takes one cell of the target at a time.
extern "C" __global__ void gather_bins(
    const u8* __restrict__ source,  // [pack][n_source_rows]
    i64 n_source_rows,
    const int* __restrict__ rows,   // [n_rows]: the source's rows to copy
    i64 n_rows,
    i64 n_packs,
    u8* __restrict__ target         // [pack][n_rows]
) {
  for (i64 cell = thread_in_grid(); cell < n_packs * n_rows; cell += threads_in_grid()) {
    const i64 pack = cell / n_rows;
    target[cell] = source[pack * n_source_rows + rows[cell % n_rows]];
  }
}

// A float as a double. The plain conversion would flush a subnormal.
__device__ inline double widen(float value) {
  if (exponent_field(value) != 0) return value;
  const u32 bits = __float_as_uint(value);
  const double magnitude = bits % (1u << FLOAT_FRACTION_BITS) * power_of_two(1 - FLOAT_BIAS - FLOAT_FRACTION_BITS);
  return bits >> 31 ? -magnitude : magnitude;
}

// Scales targets that have travelled as bytes or as floats. The other of those two pointers is null.
//
// The grid has any number of blocks. A thread takes one row at a time.
extern "C" __global__ void scale_targets(
    const u8* __restrict__ bytes,      // [row]
    const float* __restrict__ floats,  // [row]
    i64 n_rows,
    double factor,
    double* __restrict__ target        // [row]
) {
  for (i64 row = thread_in_grid(); row < n_rows; row += threads_in_grid()) {
    target[row] = factor * (bytes ? bytes[row] : widen(floats[row]));
  }
}
