"""The order in which a best-first search pops a tree's nodes, and binary heaps that keep it.

Such a search always pops the known node with the highest gain, and only then learns of its children. So a node with a
high gain may have to wait for an ancestor with a low one. `pops_before` tells the order of any two nodes without
running the search, from their ancestors alone.

The portable kernels run this as plain Python, and the CPU kernels compile the same text with Numba.
`cuda/best_first.cu` has the same order under the same names, and keeps it in a sorted list.
"""

from gpuboost.array_types import HostArray
from gpuboost.kernels.records import Node, RecordArray

# Which node a heap has at its top, `heap[0]`. Each is what `pops_before(upper, lower)` says of any two of its nodes of
# which one lies above the other.
FIRST_ON_TOP = True
LAST_ON_TOP = False


def precedes(nodes: RecordArray[Node], first: int, second: int) -> bool:
    """Of two nodes that are both known: the higher gain, then the shorter path, then the path further left."""
    if nodes[first].gain != nodes[second].gain:
        return nodes[first].gain > nodes[second].gain
    if nodes[first].depth != nodes[second].depth:
        return nodes[first].depth < nodes[second].depth
    # Climb to where the two paths part. Of those two siblings, the left one has the lower number.
    while nodes[first].parent != nodes[second].parent:
        first = nodes[first].parent
        second = nodes[second].parent
    return first < second


def link_weaker_ancestor(nodes: RecordArray[Node], node: int) -> None:
    """Set `weaker_ancestor` for a node that has just got its gain."""
    ancestor = nodes[node].parent
    while ancestor >= 0 and nodes[ancestor].gain >= nodes[node].gain:
        ancestor = nodes[ancestor].weaker_ancestor
    nodes[node].weaker_ancestor = ancestor


def pops_before(nodes: RecordArray[Node], first: int, second: int) -> bool:
    """Whether a best-first search pops one node before another.

    Once the search has popped a node, it pops all that it can reach from there through higher gains before it turns to
    anything else. So a node counts as its weaker ancestor against all that is not linked to that ancestor too, and the
    order is decided where the two nodes' chains of links part. An ancestor has a lower number than its descendants.
    """
    while nodes[first].weaker_ancestor != nodes[second].weaker_ancestor:
        if nodes[first].weaker_ancestor > nodes[second].weaker_ancestor:
            first = nodes[first].weaker_ancestor
            if first == second:
                return False
        else:
            second = nodes[second].weaker_ancestor
            if first == second:
                return True
    return precedes(nodes, first, second)


def push(nodes: RecordArray[Node], heap: HostArray, length: int, node: int, top: bool) -> None:
    """Add a node to a heap that has `length` nodes so far. `top` is FIRST_ON_TOP or LAST_ON_TOP."""
    place = length
    while place > 0:
        above = (place - 1) // 2
        if pops_before(nodes, heap[above], node) == top:
            break
        heap[place] = heap[above]
        place = above
    heap[place] = node


def replace_top(nodes: RecordArray[Node], heap: HostArray, length: int, node: int, top: bool) -> None:
    """Take the top off a heap of `length` nodes, and add a node in its stead."""
    place = 0
    while 2 * place + 1 < length:
        below = 2 * place + 1
        if below + 1 < length and pops_before(nodes, heap[below + 1], heap[below]) == top:
            below += 1
        if pops_before(nodes, node, heap[below]) == top:
            break
        heap[place] = heap[below]
        place = below
    heap[place] = node
