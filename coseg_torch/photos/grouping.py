"""Partitions a large collection into groups of similar photos, which are processed sequentially."""

import torch
import torch.nn.functional as F
from torch import Tensor

MAX_GROUP_SIZE = 96
"""The maximum number of photos whose features are held in memory at once."""
_POWER_ITERATIONS = 12


def group_by_similarity(embeddings: Tensor, max_size: int) -> list[list[int]]:
    """Partition photos by recursive bisection along the first principal axis.

    Args:
        embeddings: One embedding per photo, floating point [N, C].
        max_size: The maximum number of photos in a group.

    Returns:
        Each group's row indices, in ascending order.
    """
    groups, pending = [], [torch.arange(len(embeddings), device=embeddings.device)]
    while pending:
        if len(members := pending.pop()) <= max_size:
            groups.append(sorted(members.tolist()))
            continue
        centered = embeddings[members].float()
        centered -= centered.mean(0)
        axis = centered[centered.norm(dim=1).argmax()]
        for _ in range(_POWER_ITERATIONS):
            axis = F.normalize(centered @ axis @ centered, dim=0)
        pending += members[(centered @ axis).argsort(stable=True)].chunk(2)
    return groups
