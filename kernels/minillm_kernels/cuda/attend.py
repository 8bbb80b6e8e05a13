"""Launch the attention kernels on a plan."""

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from minillm_kernels.contract import Attended, unscaled_cap
from minillm_kernels.cuda.flash import attend_tile, merge_splits
from minillm_kernels.cuda.launch import launch
from minillm_kernels.cuda.plan import MAX_SPLITS, Plan


def attend(
    q: Tensor, keys: Tensor, values: Tensor, plan: Plan, scale: float, top_k: int, cap: float | None = None
) -> Attended:
    """Launch `attend_tile`, and then `merge_splits` if the plan splits the keys among several programs."""
    problem = plan.problem
    tiling = plan.problem.tiling
    n_splits = plan.n_splits
    n_rows, n_heads, head_size = q.shape

    def empty(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return q.new_empty(n_rows, n_heads, *shape, dtype=dtype)

    output = empty(head_size, dtype=q.dtype)
    log_sum_exp = empty()
    top_index = empty(top_k, dtype=torch.int32)
    top_weight = empty(top_k)
    n_parts = n_splits if n_splits > 1 else 0
    parts = [empty(n_parts, head_size), empty(n_parts, 2)]
    parts += [empty(n_parts, top_k, dtype=torch.int32), empty(n_parts, top_k)]
    results = (output, log_sum_exp, top_index, top_weight, *parts, float(scale))
    sizes = {"D": head_size, "PADDED_D": max(next_power_of_2(head_size), 16)}  # tl.dot needs 16

    launch(
        attend_tile,
        (problem.n_tiles, n_splits, problem.n_kv_heads),
        *(q.contiguous(), keys.contiguous(), values.contiguous(), *plan.tables, *results),
        *(unscaled_cap(cap, scale), problem.window, n_rows, problem.group, problem.n_slots, top_k),
        **sizes,
        LANES=tiling.lanes,
        BLOCK=tiling.block,
        KEPT=tiling.kept_for(top_k),
        PART=tiling.part,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        maxnreg=255,  # With no limit given, ptxas aims lower and spills.
    )
    if n_parts:
        n_queries = n_rows * n_heads
        queries = 8 if n_splits <= MAX_SPLITS // 8 else 1  # Few splits mean many rows.
        sizes |= {"QUERIES": queries, "SPLITS": MAX_SPLITS // queries}
        grid = (cdiv(n_queries, queries),)
        launch(merge_splits, grid, *results, n_queries, n_splits, top_k, **sizes, num_warps=8, maxnreg=128)
    return Attended(output, log_sum_exp, top_index if top_k else None, top_weight if top_k else None)
