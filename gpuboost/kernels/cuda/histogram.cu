// The dense features' part of the histograms of all tasks of all tree slots, in one launch.
//
// A block sums a span of packs into 32-bit cells in shared memory, laid out [channel][byte][pack of the span], and
// flushes those to their features' bins in the 64-bit histogram in the pool. What a cell cannot hold goes straight to
// the pool, which the choice of scales makes rare.
//
// The variant sets CHANNELS, which is 2 when the count serves as the hessian and otherwise 3, and SPAN, which is a
// tile, or half of one on a card with little shared memory. The cells may take all the shared memory that a block can
// have, so nothing in this file may declare any more.

constexpr int SHARED_PLANE_CELLS = N_BINS * SPAN;  // A plane is one channel.
constexpr int CELL_BYTES = sizeof(u32);
constexpr int THREADS_PER_ROW = SPAN / BINS_PER_LOAD;

// Where a block's shared cells belong in the pool.
struct Sink {
  Histogram<u64> histogram;
  const RoundPack* round_packs;  // [position]
  const PackMember* members;     // [dense feature], by pack
  int first_position;            // of the span
};

// Adds to the pool what a cell that held `old` could not take of `value`.
__device__ __forceinline__ void add_overflow(const Sink& sink, int channel, u32 cell, u32 old, float value) {
  const i64 true_sum = old + __float2ll_rn(value);
  const u32 stored_sum = old + __float2int_rn(value);
  const i64 lost = true_sum - stored_sum;
  if (lost == 0) return;
  const int position = sink.first_position + cell % SPAN;
  if (position == 0) atomicAdd(sink.histogram.at(channel, TOTAL_CELL), (u64)lost);
  const RoundPack& pack = sink.round_packs[position];
#pragma unroll 1
  for (int index = pack.first_member; index < pack.stop_member; ++index) {
    const PackMember& member = sink.members[index];
    const int bin = digit_of(cell / SPAN, member.reciprocal, member.radix);
    if (member.first_cell != NO_CELL) atomicAdd(sink.histogram.at(channel, member.first_cell + bin), (u64)lost);
  }
}

// Whether a sum wrapped around: it must fall exactly if the addend is negative.
__device__ __forceinline__ bool signed_sum_wraps(u32 old, int addend) { return (old + addend < old) != (addend < 0); }

__device__ __forceinline__ bool unsigned_sum_wraps(u32 old, u32 addend) { return old + addend < old; }

// Word i of the result is word i ^ flip of `words`, for a flip from 0 to 3. Unlike indexing, this stays in registers.
__device__ __forceinline__ uint4 flip_words(uint4 words, int flip) {
  if (flip & 1) words = make_uint4(words.y, words.x, words.w, words.z);
  if (flip & 2) words = make_uint4(words.z, words.w, words.x, words.y);
  return words;
}

// Moves each of four words one place down. A loop can so go through them without indexing, which would leave registers.
__device__ __forceinline__ void drop_first(u32* words) {
#pragma unroll
  for (int index = 0; index < 3; ++index) {
    words[index] = words[index + 1];
  }
}

// Byte i of the result is byte i ^ flip of `word`. Each hexadecimal digit of the selector names one byte's source.
__device__ __forceinline__ u32 flip_bytes(u32 word, int flip) { return __byte_perm(word, 0, 0x3210 ^ (0x1111 * flip)); }

__device__ __forceinline__ u32 byte_of(u32 word, int index) { return (word >> (8 * index)) & 0xff; }

// A row's scaled derivatives, also rounded to 32 bits. Conversions to 64 bits are slow on workstation cards, so only
// `add_overflow` makes them.
struct Addends {
  float gradient;
  float hessian;
  int narrow_gradient;
  int narrow_hessian;
  bool is_too_large;  // for 32 bits
};

__device__ __forceinline__ Addends make_addends(float gradient, float hessian) {
  const int narrow_gradient = __float2int_rn(gradient);
  const int narrow_hessian = __float2int_rn(hessian);
  const bool is_too_large = fabsf(gradient) >= 0x1p31f || hessian >= 0x1p31f;
  return {gradient, hessian, narrow_gradient, narrow_hessian, is_too_large};
}

// Adds a row to one cell of each of four packs. The targets are offsets in bytes, which saves a shift for each. One
// test for overflow serves all four, so that no atomic waits for the one before.
__device__ __forceinline__ void add_to_four_cells(u32* cells, const Sink& sink, u32* targets, const Addends& row) {
  u32 old_gradients[4];
  u32 old_hessians[4];
#pragma unroll
  for (int index = 0; index < 4; ++index) {
    u32* cell = (u32*)((u8*)cells + targets[index]);
    atomicAdd(cell + COUNT_CHANNEL * SHARED_PLANE_CELLS, 1u);
    old_gradients[index] = atomicAdd(cell + GRADIENT_CHANNEL * SHARED_PLANE_CELLS, (u32)row.narrow_gradient);
    old_hessians[index] =
        CHANNELS == 3 ? atomicAdd(cell + HESSIAN_CHANNEL * SHARED_PLANE_CELLS, (u32)row.narrow_hessian) : 0;
  }
  bool may_overflow = row.is_too_large;
#pragma unroll
  for (int index = 0; index < 4; ++index) {
    may_overflow |= signed_sum_wraps(old_gradients[index], row.narrow_gradient);
    may_overflow |= unsigned_sum_wraps(old_hessians[index], row.narrow_hessian);
  }
  if (!may_overflow) return;
#pragma unroll 1
  for (int turn = 0; turn < 4; ++turn) {
    const u32 cell = targets[0] / CELL_BYTES;
    add_overflow(sink, GRADIENT_CHANNEL, cell, old_gradients[0], row.gradient);
    if (CHANNELS == 3) add_overflow(sink, HESSIAN_CHANNEL, cell, old_hessians[0], row.hessian);
    drop_first(targets);
    drop_first(old_gradients);
    drop_first(old_hessians);
  }
}

// Adds a row to the 16 packs whose bytes are in `bins`.
//
// With a whole tile, a pack's cells all lie in one bank of shared memory, and a warp has 16 rows. If all took their
// packs in the same order, they would queue at the same banks. So at step s a thread takes pack s ^ flip, with
// another flip for each of the rows, and the warp's 32 atomics fall in 32 banks whatever the data.
__device__ __forceinline__ void add_row(u32* cells, const Sink& sink, uint4 bins, float gradient, float hessian) {
  const int part_of_row = threadIdx.x % THREADS_PER_ROW;
  const u32 row_in_block = threadIdx.x / THREADS_PER_ROW;
  const int word_flip = row_in_block % 4;
  const int byte_flip = row_in_block / 4 % 4;
  const int first_pack = part_of_row * BINS_PER_LOAD + word_flip * 4 + byte_flip;  // the one of step 0
  const uint4 flipped = flip_words(bins, word_flip);
  const u32 words[4] = {flipped.x, flipped.y, flipped.z, flipped.w};
  const Addends addends = make_addends(gradient, hessian);
#pragma unroll
  for (int word = 0; word < 4; ++word) {
    const u32 four_bins = flip_bytes(words[word], byte_flip);
    u32 targets[4];
#pragma unroll
    for (int byte = 0; byte < 4; ++byte) {
      const int step = word * 4 + byte;
      // The step is below SPAN, so it changes the cell's pack and leaves its byte.
      targets[byte] = (byte_of(four_bins, byte) * SPAN * CELL_BYTES + first_pack * CELL_BYTES) ^ (step * CELL_BYTES);
    }
    add_to_four_cells(cells, sink, targets, addends);
  }
}

// Adds the rows that `list` has from `start` up to `stop`. A null list stands for 0, 1, 2 and so on. This thread's bins
// of a row are at `bins[row * row_pitch]`.
//
// To hide the wait for memory, a row's number is fetched two turns ahead, and its bins and derivatives one turn ahead.
__device__ __forceinline__ void add_rows(u32* cells, const Sink& sink, const int* __restrict__ list, int start,
                                         int stop, const uint4* __restrict__ bins, int row_pitch,
                                         const float2* __restrict__ derivatives, float2 scales) {
  const u32 rows_per_turn = blockDim.x / THREADS_PER_ROW;
  auto row_at = [&](u32 index) {
    index = min(index, (u32)stop - 1);  // Fetching ahead must stay within the list.
    return list ? list[index] : (int)index;
  };
  u32 index = start + threadIdx.x / THREADS_PER_ROW;
  int next_row = row_at(index);
  uint4 next_bins = bins[(i64)next_row * row_pitch];
  float2 next_derivatives = derivatives[next_row];
  next_row = row_at(index + rows_per_turn);
  for (; index < stop; index += rows_per_turn) {
    const uint4 row_bins = next_bins;
    const float2 row_derivatives = next_derivatives;
    next_bins = bins[(i64)next_row * row_pitch];
    next_derivatives = derivatives[next_row];
    next_row = row_at(index + 2 * rows_per_turn);
    const float gradient = row_derivatives.x * scales.x;
    const float hessian = CHANNELS == 3 ? row_derivatives.y * scales.y : 0.f;
    add_row(cells, sink, row_bins, gradient, hessian);
  }
}

__device__ __forceinline__ Sums read_byte(const u32* cells, int byte, int pack_in_span) {
  return read_shared_cell(cells + byte * SPAN + pack_in_span, SHARED_PLANE_CELLS);
}

// Flushes the packs that have one feature, whose bins are their bytes.
//
// A pack's cells share one bank of shared memory, but lie side by side in the pool. So a few neighbouring threads take
// one pack, just enough that their atomics fill a sector.
__device__ __forceinline__ void flush_lone_features(const u32* cells, const Sink& sink) {
#pragma unroll 1
  for (int index = threadIdx.x; index < SHARED_PLANE_CELLS; index += blockDim.x) {
    const int pack_in_span = index / SECTOR_CELLS % SPAN;
    const int first_cell = sink.round_packs[sink.first_position + pack_in_span].first_cell;
    if (first_cell == NO_CELL) continue;
    const int unaligned_byte = index / (SECTOR_CELLS * SPAN) * SECTOR_CELLS + index % SECTOR_CELLS;
    const int byte = (u32)(unaligned_byte - first_cell % SECTOR_CELLS) % N_BINS;
    const bool has_rows = cells[COUNT_CHANNEL * SHARED_PLANE_CELLS + byte * SPAN + pack_in_span] != 0;
    if (has_rows) add_to_pool(sink.histogram, first_cell + byte, read_byte(cells, byte, pack_in_span));
  }
}

// The sums of the bytes in which a feature has that digit. They come in runs of `stride`.
__device__ __forceinline__ Sums sum_digit(const u32* cells, int pack_in_span, const PackMember& member, int digit) {
  Sums sums = {0, 0, 0};
  int left_in_run = member.stride;
#pragma unroll 1
  for (int byte = digit * member.stride; byte < member.pack_size; ++byte) {
    sums = sums + read_byte(cells, byte, pack_in_span);
    if (--left_in_run != 0) continue;
    left_in_run = member.stride;
    byte += member.stride * (member.radix - 1);
  }
  return sums;
}

// Flushes the packs that have several features. A thread sums one bin of one of them at a time, so that the pool gets
// one atomic for each bin and not for each byte. Neighbouring threads take neighbouring packs, and so share no bank.
__device__ __forceinline__ void flush_shared_packs(const u32* cells, const Sink& sink) {
  const int pack_in_span = threadIdx.x % SPAN;
  const RoundPack pack = sink.round_packs[sink.first_position + pack_in_span];
  if (pack.first_cell != NO_CELL) return;
  int index = pack.first_member;
#pragma unroll 1
  for (int digit = threadIdx.x / SPAN;; digit += blockDim.x / SPAN) {
    for (; index < pack.stop_member && digit >= sink.members[index].radix; ++index) {
      digit -= sink.members[index].radix;  // The count goes on through the next feature's bins.
    }
    if (index == pack.stop_member) return;
    const PackMember member = sink.members[index];
    if (member.first_cell == NO_CELL) continue;
    const Sums sums = sum_digit(cells, pack_in_span, member, digit);
    if (sums.n_rows != 0) add_to_pool(sink.histogram, member.first_cell + digit, sums);
  }
}

// Any pack's bytes add up to the totals, so the last warp sums those of the first pack.
__device__ __forceinline__ void flush_totals(const u32* cells, const Sink& sink) {
  if (sink.first_position != 0 || warp_in_block() != warps_in_block() - 1) return;
  Sums totals = {0, 0, 0};
#pragma unroll 1
  for (int byte = lane_in_warp(); byte < N_BINS; byte += WARP_SIZE) {
    totals = totals + read_byte(cells, byte, /* pack_in_span */ 0);
  }
  add_totals_of_warp(sink.histogram, totals);
}

// Adds each task's rows to its histogram, which `route_rows` has cleared.
//
// The grid has one axis, which is [part][span], with at least one part for each tree slot. A block sums one span of
// packs for one part of a slot's list of rows, which may reach over several tasks. THREADS_PER_ROW neighbouring
// threads share a row. The launch gives the block shared memory for its cells.
extern "C" __global__ void __launch_bounds__(1024, 1) build_histograms(
    const Settings settings,
    const Sizes sizes,
    const LoopState* loop_state,
    const TreeState* tree_states,               // [tree slot]
    const HistogramTask* tasks,                 // [tree slot][task]
    const RoundPack* __restrict__ round_packs,  // [position]
    const int* n_round_packs,
    const PackMember* __restrict__ members,     // [dense feature], by pack
    const uint4* __restrict__ by_row,           // [training row][position], with BINS_PER_LOAD bytes in each element
    const float2* __restrict__ derivatives,     // [output][training row]: the gradient and the hessian
    const int* __restrict__ root_rows,          // the drawn rows, or null without row sampling
    const int* __restrict__ row_lists,          // [tree slot][list_length]: the rows of each task in turn
    i64 list_length,
    int min_share,                              // the fewest rows that are worth a block
    u64* pool                                   // the histograms, as in layout.cu
) {
  u32* cells = (u32*)shared_memory;
  const int n_spans = divide_rounding_up(*n_round_packs, SPAN);
  const int first_position = blockIdx.x % n_spans * SPAN;
  const Share share = find_share(settings, tree_states, blockIdx.x / n_spans, gridDim.x / n_spans, min_share);
  if (share.tree_slot == settings.n_tree_slots) return;

  const TreeState& tree_state = tree_states[share.tree_slot];
  const int* list = find_list(settings, tree_state, root_rows, row_lists + share.tree_slot * list_length);
  const float2 scales = make_float2(tree_state.gradient_scale, tree_state.hessian_scale);
  derivatives += (i64)output_of(settings, loop_state, share.tree_slot) * settings.n_train;
  by_row += first_position / BINS_PER_LOAD + threadIdx.x % THREADS_PER_ROW;

  for_each_task(settings, share, tree_state, tasks, [&](int node, int start, int stop) {
    const Histogram<u64> histogram = find_histogram(settings, sizes, pool, share.tree_slot, node);
    const Sink sink = {histogram, round_packs, members, first_position};
    clear_shared_cells(cells, SHARED_PLANE_CELLS);
    add_rows(cells, sink, list, start, stop, by_row, LOADS_PER_TILE * sizes.n_tiles, derivatives, scales);
    __syncthreads();
    flush_lone_features(cells, sink);
    flush_shared_packs(cells, sink);
    flush_totals(cells, sink);
  });
}
