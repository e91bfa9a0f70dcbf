// Steps down a growing tree, for the kernels that visit rows.
//
// The variant sets `NodeId`, the type of 16 or 32 bits in which each row holds the number of its node, and
// HAS_ENTRIES, which says whether a split may be on a sparse feature.

// Left to itself, the compiler would load each field on its own.
__device__ inline Route load_route(const Route* routes, u32 node) {
  const uint4 words = *(const uint4*)(routes + node);
  Route route;
  memcpy(&route, &words, sizeof(route));
  return route;
}

__device__ inline int child_of(const Route& route, const Split& split, int bin) {
  const int side = bin_goes_left(route, split, bin) ? 0 : 1;
  return route.left + side;
}

// A row's node in a finished tree. Routing moves rows only as far as histograms need them, which may leave one step.
// `routes`, `splits` and `node_of_row` are the tree's own.
__device__ inline int last_node(const Route* routes, const Split* splits, const BinnedRows& binned,
                                const NodeId* node_of_row, i64 row) {
  // Until rows leave the root, `node_of_row` still holds the nodes of an earlier tree.
  const int node = routes[ROOT].moves_rows ? node_of_row[row] : ROOT;
  const Route route = load_route(routes, node);
  const bool is_expanded = route.left != 0;
  if (!is_expanded) return node;
  return child_of(route, splits[node], read_code<HAS_ENTRIES>(binned, route.locator, row));
}

// One tree's share of the buffers.
struct GrownTree {
  const Route* routes;        // [node]
  const Node* nodes;          // [node]
  const Split* splits;        // [node]
  const NodeId* node_of_row;  // [row]
};

// A row's score after the tree.
__device__ inline double add_leaf(double score, const GrownTree& tree, const BinnedRows& binned, i64 row) {
  return score + tree.nodes[last_node(tree.routes, tree.splits, binned, tree.node_of_row, row)].value;
}
