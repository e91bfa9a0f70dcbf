"""The operations of a recorded cycle from `plant_roots` to `close_trees`, in as few launches as they allow.

The workspace's own methods launch each operation alone, so that lockstep can name the first one that differs. Here the
same kernels get the arguments that let them do a neighbour's work too.
"""

from gpuboost.kernels.cuda.workspace import CudaWorkspace


def grow_trees(workspace: CudaWorkspace, n_waves: int, updates_scores: bool) -> None:
    """Without `updates_scores` there must be one output, and the next gradients must add the last tree."""
    closes_in_last_wave = not updates_scores and not workspace.refits
    for wave in range(n_waves):
        workspace.launch_routing(workspace.values | {"plants": wave == 0})
        workspace.build_histograms()
        workspace.search_splits()
        workspace.choose_splits(closes=closes_in_last_wave and wave == n_waves - 1)
    if closes_in_last_wave:
        return
    workspace.refit_leaves()
    if updates_scores:
        workspace.update_scores()
    workspace.close_trees()
