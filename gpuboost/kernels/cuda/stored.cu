// Reading features from a copy of the user's own bytes, in which each column has its own type and stride.
//
// It is compiled with binning.cu, so that a fit need not wait for the compiler because its input has a new form.

struct StoredColumn {
  i64 start;       // These two count bytes.
  i64 row_stride;
  i64 kind;        // the code of NumPy's letter
  i64 size;        // the bytes of a value
};

template <class Stored>
__device__ inline Feature load_as_feature(const u8* cell) {
  return *(const Stored*)cell;
}

// A value as NumPy converts it, but for a float32 subnormal. That counts as zero, and so must not be widened.
__device__ inline Feature read_cell(const u8* cell, int kind, int size) {
  if (kind == 'f' && size == 4) {
    const float value = *(const float*)cell;
    return exponent_field(value) == 0 ? 0.0f : value;
  }
  if (kind == 'f') return load_as_feature<double>(cell);
  if (kind == 'b') return *cell != 0;
  const bool is_signed = kind == 'i';
  if (size == 1) return is_signed ? load_as_feature<signed char>(cell) : load_as_feature<u8>(cell);
  if (size == 2) return is_signed ? load_as_feature<short>(cell) : load_as_feature<unsigned short>(cell);
  if (size == 4) return is_signed ? load_as_feature<int>(cell) : load_as_feature<u32>(cell);
  return is_signed ? load_as_feature<i64>(cell) : load_as_feature<u64>(cell);
}

// The grid has any number of blocks, and each takes one patch of TILE rows by TILE columns at a time. A warp reads a
// column of the patch, so its lanes agree on the type, and then writes a row of it.
extern "C" __global__ void read_stored(
    const u8* __restrict__ memory,
    const i64* __restrict__ columns,  // [n_columns][field of a StoredColumn]
    int n_columns,
    const int* __restrict__ rows,     // [n_rows]: those to read. Null stands for those from `first_row` on.
    int first_row,
    int n_rows,
    Feature* __restrict__ target      // [n_rows][n_columns]
) {
  __shared__ Feature patch[TILE][TILE + 1];  // [row][column]. The padding spreads a column over all banks.
  const int lane = lane_in_warp();
  const i64 patches_across = divide_rounding_up(n_columns, TILE);
  const i64 n_patches = patches_across * divide_rounding_up(n_rows, TILE);
  for (i64 index = blockIdx.x; index < n_patches; index += gridDim.x) {
    const int top = index / patches_across * TILE;
    const int left = index % patches_across * TILE;
    __syncthreads();  // The previous patch may still be in use.
    if (top + lane < n_rows) {
      const i64 row = rows ? rows[top + lane] : first_row + top + lane;
#pragma unroll 1
      for (int across = warp_in_block(); across < TILE && left + across < n_columns; across += warps_in_block()) {
        const StoredColumn column = ((const StoredColumn*)columns)[left + across];
        patch[lane][across] = read_cell(memory + column.start + row * column.row_stride, column.kind, column.size);
      }
    }
    __syncthreads();
    if (left + lane >= n_columns) continue;
#pragma unroll 1
    for (int down = warp_in_block(); down < TILE && top + down < n_rows; down += warps_in_block()) {
      target[(i64)(top + down) * n_columns + left + lane] = patch[down][lane];
    }
  }
}
