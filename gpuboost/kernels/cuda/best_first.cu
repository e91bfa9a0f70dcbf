// The order in which a best-first search pops a tree's nodes, and a list that a block of threads keeps in that order.
//
// kernels/best_first.py is the definition of the order, and explains it. Its heaps take one node at a time, so here a
// whole wave is sorted and then merged into the list.

// Of two nodes that are both known: the higher gain, then the shorter path from the root, then the path further left.
__device__ inline bool precedes(const Node* nodes, int first, int second) {
  if (nodes[first].gain != nodes[second].gain) return nodes[first].gain > nodes[second].gain;
  if (nodes[first].depth != nodes[second].depth) return nodes[first].depth < nodes[second].depth;
  while (nodes[first].parent != nodes[second].parent) {
    first = nodes[first].parent;
    second = nodes[second].parent;
  }
  return first < second;
}

// Sets `weaker_ancestor` for a node that has just got its gain.
__device__ inline void link_weaker_ancestor(Node* nodes, int node) {
  int ancestor = nodes[node].parent;
  while (ancestor >= ROOT && nodes[ancestor].gain >= nodes[node].gain) {
    ancestor = nodes[ancestor].weaker_ancestor;
  }
  nodes[node].weaker_ancestor = ancestor;
}

// Whether a best-first search pops one node before another.
__device__ inline bool pops_before(const Node* nodes, int first, int second) {
  while (nodes[first].weaker_ancestor != nodes[second].weaker_ancestor) {
    if (nodes[first].weaker_ancestor > nodes[second].weaker_ancestor) {
      first = nodes[first].weaker_ancestor;
      if (first == second) return false;
    } else {
      second = nodes[second].weaker_ancestor;
      if (first == second) return true;
    }
  }
  return precedes(nodes, first, second);
}

// By binary search, the number of a list's entries that pass a test. Those that do must all come first.
template <class Test>
__device__ inline int count_leading(const int* list, int length, Test passes) {
  int n_passing = 0;
  while (n_passing < length) {
    const int middle = (n_passing + length) / 2;
    if (passes(list[middle])) {
      n_passing = middle + 1;
    } else {
      length = middle;
    }
  }
  return n_passing;
}

// How many nodes of a sorted list are popped before `node`.
__device__ inline int count_ahead(const Node* nodes, const int* list, int length, int node) {
  return count_leading(list, length, [&](int other) { return pops_before(nodes, other, node); });
}

// The new nodes with a worthwhile split, on their way into the list.
struct Arrivals {
  int* nodes;
  int* scratch;  // as much room again
  int count;
};

// A merge sort, which swaps the two buffers in each pass. A node's place in a merged pair of runs is its place in its
// own run, plus the other run's nodes that are ahead of it. Every thread of the block must call it.
__device__ inline void sort_arrivals(const Node* nodes, Arrivals& arrivals) {
  for (int run_length = 1; run_length < arrivals.count; run_length *= 2) {
#pragma unroll 1
    for (int index = threadIdx.x; index < arrivals.count; index += blockDim.x) {
      const int node = arrivals.nodes[index];
      const int own_start = index & -run_length;
      const int other_start = own_start ^ run_length;
      const int other_length = min(max(arrivals.count - other_start, 0), run_length);
      const int n_ahead = count_ahead(nodes, arrivals.nodes + other_start, other_length, node);
      arrivals.scratch[min(own_start, other_start) + (index - own_start) + n_ahead] = node;
    }
    __syncthreads();
    arrivals = {arrivals.scratch, arrivals.nodes, arrivals.count};
  }
}

// Inserts the arrivals into a sorted list, and returns its new length. A node beyond `max_length` drops out, and its
// split is undone. The list's buffer has room for two such lists. Every thread of the block must call it.
__device__ int merge_arrivals(Node* nodes, int* list, int length, int max_length, Arrivals arrivals) {
  if (arrivals.count == 0) return length;
  sort_arrivals(nodes, arrivals);

  int* merged = list + max_length;
  int* gaps = arrivals.scratch;  // [arrival]: the old nodes that stay ahead of it
#pragma unroll 1
  for (int index = threadIdx.x; index < arrivals.count; index += blockDim.x) {
    const int node = arrivals.nodes[index];
    gaps[index] = count_ahead(nodes, list, length, node);
    const int position = gaps[index] + index;
    if (position < max_length) merged[position] = node;
  }
  __syncthreads();

  const int first_moved = gaps[0];
#pragma unroll 1
  for (int index = first_moved + threadIdx.x; index < length; index += blockDim.x) {
    const int position = index + count_leading(gaps, arrivals.count, [&](int gap) { return gap <= index; });
    if (position < max_length) {
      merged[position] = list[index];
    } else {
      nodes[list[index]].is_split = false;
    }
  }
  __syncthreads();

  const int merged_length = min(length + arrivals.count, max_length);
#pragma unroll 1
  for (int position = first_moved + threadIdx.x; position < merged_length; position += blockDim.x) {
    list[position] = merged[position];
  }
  __syncthreads();
  return merged_length;
}
