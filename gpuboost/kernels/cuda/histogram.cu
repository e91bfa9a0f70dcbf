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
constexpr u32 CELL_BYTES = sizeof(u32);
constexpr u32 ALL_STEPS = (1u << BINS_PER_LOAD) - 1;  // a bit for each of the packs that a thread adds a row to
constexpr float NARROW_LIMIT = 0x1p31f;               // From this magnitude on, an addend needs more than 32 bits.
constexpr int THREADS_PER_ROW = SPAN / BINS_PER_LOAD;

// Where a block's shared cells belong in the pool.
struct Sink {
  Histogram<u64> histogram;
  const RoundPack* round_packs;  // [position]
  const PackMember* members;     // [dense feature], by pack
  int first_position;            // of the span
};

// Adds to the pool what the cell of a pack's byte has lost.
__device__ __forceinline__ void add_lost(const Sink& sink, int channel, int pack_in_span, int byte, i64 lost) {
  const int position = sink.first_position + pack_in_span;
  if (position == 0) atomicAdd(sink.histogram.at(channel, TOTAL_CELL), (u64)lost);
  const RoundPack& pack = sink.round_packs[position];
#pragma unroll 1
  for (int index = pack.first_member; index < pack.stop_member; ++index) {
    const PackMember& member = sink.members[index];
    const int bin = digit_of(byte, member.reciprocal, member.radix);
    if (member.first_cell != NO_CELL) atomicAdd(sink.histogram.at(channel, member.first_cell + bin), (u64)lost);
  }
}

// A reordering of 16 bytes that puts byte i ^ `mask` in place i. Unlike indexing, it leaves them in registers.
struct Flip {
  bool swaps_halves;
  u32 selector;  // Each hexadecimal digit names one of a half's bytes.

  __device__ uint4 apply(uint4 bytes) const {
    if (swaps_halves) bytes = make_uint4(bytes.z, bytes.w, bytes.x, bytes.y);
    return make_uint4(__byte_perm(bytes.x, bytes.y, selector), __byte_perm(bytes.y, bytes.x, selector),
                      __byte_perm(bytes.z, bytes.w, selector), __byte_perm(bytes.w, bytes.z, selector));
  }
};

__device__ __forceinline__ Flip make_flip(u32 mask) { return {(mask & 8) != 0, 0x3210 ^ (0x1111 * (mask % 8))}; }

__device__ __forceinline__ u64 join_halves(u32 high, u32 low) { return (u64)high << 32 | low; }

// A row's scaled derivative, on its way into one cell at each of BINS_PER_LOAD steps.
struct Addend {
  float value;
  int narrow;  // the nearest that 32 bits can hold
  // Each step shifts in a bit: whether its unsigned addition has carried. The bits above those mean nothing. If they
  // began as zeros, the compiler would spend an instruction at each step to keep them so.
  u32 carries;

  __device__ explicit Addend(float scaled) : value(scaled), narrow(__float2int_rn(scaled)), carries(narrow) {}

  // Repeating the cell's addition with `carries` as both high halves doubles those and adds the new carry, in two
  // instructions. Nothing branches on the cell's old value, so no atomic waits for the one before.
  __device__ void add_to(u32* cell) {
    const u32 old = atomicAdd(cell, (u32)narrow);
    carries = (join_halves(carries, old) + join_halves(carries, narrow)) >> 32;
  }

  // A negative addend is a large unsigned one, which carries unless the cell wraps around.
  __device__ u32 wraps() const { return carries ^ (narrow >> 31); }

  // Conversions to 64 bits are slow on workstation cards, so only this makes one.
  __device__ i64 lost_at(int bit) const {
    const i64 cut_off = __float2ll_rn(value) - narrow;
    const i64 wrap = narrow < 0 ? -(1ll << 32) : 1ll << 32;
    return (wraps() >> bit) & 1 ? cut_off + wrap : cut_off;
  }
};

// Adds to the pool what one channel's cells could not take of a row. `add_row` explains the steps.
__device__ __forceinline__ void add_losses(const Sink& sink, int channel, uint4 flipped, int first_pack,
                                           const Addend& addend) {
  u32 bits_left = fabsf(addend.value) >= NARROW_LIMIT ? ALL_STEPS : addend.wraps() & ALL_STEPS;
  while (bits_left != 0) {
    const int bit = 31 - __clz(bits_left);
    bits_left ^= 1u << bit;
    const int step = BINS_PER_LOAD - 1 - bit;
    const int byte = byte_of(make_flip(step).apply(flipped).x, 0);
    add_lost(sink, channel, first_pack ^ step, byte, addend.lost_at(bit));
  }
}

// Adds a row to the 16 packs whose bytes are in `flipped`, in the order of the steps.
//
// With a whole tile, a pack's cells all lie in one bank of shared memory, and a warp has 16 rows. If all took their
// packs in the same order, they would queue at the same banks. So at step s a thread takes pack `first_pack ^ s`, with
// another first pack for each of the rows, and the warp's 32 atomics fall in 32 banks whatever the data.
__device__ __forceinline__ void add_row(u32* cells, const Sink& sink, int first_pack, uint4 flipped, Addend gradient,
                                        Addend hessian) {
  const u32 words[4] = {flipped.x, flipped.y, flipped.z, flipped.w};
#pragma unroll
  for (int step = 0; step < BINS_PER_LOAD; ++step) {
    // Offsets in bytes save a shift. The step is below SPAN, so it changes the cell's pack and leaves its byte.
    const u32 in_first_pack = scale_byte(words[step / 4], step % 4, SPAN * CELL_BYTES, first_pack * CELL_BYTES);
    u32* cell = (u32*)((u8*)cells + (in_first_pack ^ (step * CELL_BYTES)));
    atomicAdd(cell + COUNT_CHANNEL * SHARED_PLANE_CELLS, 1u);
    gradient.add_to(cell + GRADIENT_CHANNEL * SHARED_PLANE_CELLS);
    if (CHANNELS == 3) hessian.add_to(cell + HESSIAN_CHANNEL * SHARED_PLANE_CELLS);
  }
  const bool has_wrapped = (gradient.wraps() | hessian.carries) & ALL_STEPS;  // No hessian is negative.
  const bool is_too_large = fmaxf(fabsf(gradient.value), hessian.value) >= NARROW_LIMIT;
  if (!(has_wrapped | is_too_large)) return;
  add_losses(sink, GRADIENT_CHANNEL, flipped, first_pack, gradient);
  if (CHANNELS == 3) add_losses(sink, HESSIAN_CHANNEL, flipped, first_pack, hessian);
}

// Adds the rows that `list` has from `start` up to `stop`. A null list stands for 0, 1, 2 and so on. This thread's bins
// of row 0 are at `bins`.
//
// To hide the wait for memory, a row's number is fetched two turns ahead, and its bins and derivatives one turn ahead.
__device__ __forceinline__ void add_rows(u32* cells, const Sink& sink, const int* __restrict__ list, int start,
                                         int stop, const uint4* __restrict__ bins, u32 row_bytes,
                                         const float2* __restrict__ derivatives, float2 scales) {
  const u32 rows_per_turn = blockDim.x / THREADS_PER_ROW;
  const u32 flip_mask = threadIdx.x / THREADS_PER_ROW % BINS_PER_LOAD;
  const int first_pack = pin_value(threadIdx.x % THREADS_PER_ROW * BINS_PER_LOAD + flip_mask);
  const Flip flip = {make_flip(first_pack).swaps_halves, pin_value(make_flip(flip_mask).selector)};
  auto bins_of = [&](u32 row) { return *(const uint4*)((const u8*)bins + multiply_wide(row, row_bytes)); };
  auto row_at = [&](u32 index) {
    index = min(index, (u32)stop - 1);  // Fetching ahead must stay within the list.
    return list ? (u32)list[index] : index;
  };
  u32 index = start + threadIdx.x / THREADS_PER_ROW;
  u32 next_row = row_at(index);
  uint4 next_bins = bins_of(next_row);
  float2 next_derivatives = derivatives[next_row];
  next_row = row_at(index + rows_per_turn);
  for (; index < stop; index += rows_per_turn) {
    const uint4 flipped = flip.apply(next_bins);
    const float2 row_derivatives = next_derivatives;
    next_bins = bins_of(next_row);
    next_derivatives = derivatives[next_row];
    next_row = row_at(index + 2 * rows_per_turn);
    const float gradient = row_derivatives.x * scales.x;
    const float hessian = CHANNELS == 3 ? row_derivatives.y * scales.y : 0.f;
    add_row(cells, sink, first_pack, flipped, Addend(gradient), Addend(hessian));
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
    const int* __restrict__ root_rows,          // [sample][root_list_length], or null without row sampling
    i64 root_list_length,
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
  const int output = output_of(settings, loop_state, share.tree_slot);
  root_rows += sample_of(settings, output) * root_list_length;
  const int* list = find_list(settings, tree_state, root_rows, row_lists + share.tree_slot * list_length);
  const float2 scales = make_float2(tree_state.gradient_scale, tree_state.hessian_scale);
  derivatives = pin_address(derivatives + (i64)output * settings.n_train);
  by_row = pin_address(by_row + first_position / BINS_PER_LOAD + threadIdx.x % THREADS_PER_ROW);

  for_each_task(settings, share, tree_state, tasks, [&](int node, int start, int stop) {
    const Histogram<u64> histogram = find_histogram(settings, sizes, pool, share.tree_slot, node);
    const Sink sink = {histogram, round_packs, members, first_position};
    clear_shared_cells(cells, SHARED_PLANE_CELLS);
    add_rows(cells, sink, list, start, stop, by_row, TILE * sizes.n_tiles, derivatives, scales);
    __syncthreads();
    flush_lone_features(cells, sink);
    flush_shared_packs(cells, sink);
    flush_totals(cells, sink);
  });
}
