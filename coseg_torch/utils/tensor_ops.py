"""Tensor helpers: transfer, precision, batching, indexing, statistics and sampling."""

import math
from collections.abc import Callable, Iterator
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from coseg_torch.utils.parallel import get_core_count, parallel_map

BatchFunction = Callable[[slice], tuple[Tensor, ...]]

_GPU_MEMORY_DIVISOR = 3
"""A GPU batch uses the available memory divided by this."""
_CPU_BATCH_BYTES = 32 << 20
"""About the size of a CPU's caches."""


def upload_array(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy `array` to `device` asynchronously, through pinned memory. On the CPU the tensor shares its memory."""
    tensor = torch.from_numpy(array)
    if device.type == "cuda":
        with torch.cuda.device(device):  # pinning opens a context on the thread's current GPU, initially GPU 0
            tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)


def get_half_dtype(device: torch.device) -> torch.dtype:
    """Return the networks' dtype: float16 on CUDA, bfloat16 on a CPU with instructions for it, else float32."""
    if device.type == "cuda":
        return torch.float16
    return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32


def get_available_bytes(device: torch.device) -> int:
    """Return the free GPU memory plus the memory that PyTorch's allocator has reserved but not allocated."""
    unallocated = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + unallocated


def _run_gpu_batches(function: BatchFunction, item_count: int, batch_size: int) -> Iterator[tuple[Tensor, ...]]:
    start = 0
    while start < item_count:
        try:
            yield function(slice(start, min(item_count, start + batch_size)))
            start += batch_size
        except torch.OutOfMemoryError:
            if batch_size == 1:
                raise
            batch_size //= 2


def _run_cpu_batches(function: BatchFunction, item_count: int, batch_size: int) -> Iterator[tuple[Tensor, ...]]:
    thread_count = get_core_count()
    batch_count = min(item_count, thread_count * math.ceil(item_count / batch_size / thread_count))
    offsets = (item_count * index // batch_count for index in range(batch_count + 1))
    batches = [slice(start, stop) for start, stop in pairwise(offsets)]
    return parallel_map(function, batches) if batch_count > 1 else map(function, batches)


def run_in_batches(
    function: BatchFunction, item_count: int, item_bytes: int, device: torch.device
) -> tuple[Tensor, ...]:
    """Run `function` on batches that fit in memory.

    A GPU batch uses a third of the available memory, and is halved after each out-of-memory error. A CPU batch uses
    32 MB, and one batch runs per core.

    Args:
        function: Maps a slice of `range(item_count)` to a tuple of tensors.
        item_count: The number of items, at least 1.
        item_bytes: The approximate peak memory that `function` needs per item.
        device: The device that `function` computes on.

    Returns:
        Each output of `function`, concatenated along dimension 0 in item order.
    """
    if device.type == "cuda":
        run_batches, batch_bytes = _run_gpu_batches, get_available_bytes(device) // _GPU_MEMORY_DIVISOR
    else:
        run_batches, batch_bytes = _run_cpu_batches, _CPU_BATCH_BYTES
    outputs = run_batches(function, item_count, max(1, min(item_count, batch_bytes // item_bytes)))
    return tuple(torch.cat(chunks) if len(chunks) > 1 else chunks[0] for chunks in zip(*outputs, strict=True))


def gather_per_frame(values: Tensor, index: Tensor) -> Tensor:
    """Index each frame's values with that frame's indices.

    Args:
        values: Any dtype, [T, S, *value_shape].
        index: Integers in [0, S), [T, *index_shape].

    Returns:
        `values[t, index[t]]` for each frame t, [T, *index_shape, *value_shape].
    """
    if values.ndim == 2:
        return values.gather(1, index.flatten(1).long()).view(index.shape)
    offsets = torch.arange(len(values), device=values.device)[:, None] * values.shape[1]
    rows = values.flatten(0, 1).index_select(0, (index.flatten(1) + offsets).flatten())
    return rows.view(*index.shape, *values.shape[2:])


def weighted_mean(values: Tensor, weights: Tensor, dim: int | tuple[int, ...], keepdim: bool = False) -> Tensor:
    """Average `values` over `dim` with non-negative, broadcastable `weights`. The result is 0 where they sum to 0."""
    return (values * weights).sum(dim, keepdim) / weights.sum(dim, keepdim).clamp(min=1e-12)


def topk_mean(values: Tensor, k: int) -> Tensor:
    """Return the mean [..., 1] of the `k` largest of float `values` [..., N]. `k` is clamped to [1, N]."""
    return values.topk(min(max(1, k), values.shape[-1]), -1).values.mean(-1, keepdim=True)


def linear_ramp(values: Tensor, low: float, high: float) -> Tensor:
    """Map `values` linearly from [`low`, `high`] to [0, 1], clamping outside that interval."""
    return ((values - low) / (high - low)).clamp(0, 1)


def sample_indices(weights: Tensor, sample_count: int, generator: torch.Generator) -> Tensor:
    """Draw indices in proportion to `weights` by systematic sampling.

    Args:
        weights: Non-negative, [..., N].
        sample_count: The number of indices per row.
        generator: A CPU generator, so that the sample is the same on every device.

    Returns:
        Indices in [0, N) in random order, int64 [..., sample_count].
    """
    quantiles = (torch.randperm(sample_count, generator=generator) + 0.5).to(weights.device) / sample_count
    cumulative = weights.double().cumsum(-1)
    return torch.searchsorted(cumulative, quantiles * cumulative[..., -1:]).clamp(max=cumulative.shape[-1] - 1)


def fit_kmeans(points: Tensor, cluster_count: int, iterations: int = 6) -> Tensor:
    """Cluster points by batched Lloyd iterations.

    Args:
        points: Float [..., N, C], in random order, because the first points initialize the centroids.
        cluster_count: The number of clusters. An empty cluster keeps its previous centroid.
        iterations: The number of iterations.

    Returns:
        The centroids, [..., cluster_count, C].
    """
    centroids = points[..., torch.arange(cluster_count, device=points.device) % points.shape[-2], :]
    for _ in range(iterations):
        nearest = (centroids.square().sum(-1)[..., None, :] - 2 * points @ centroids.mT).argmin(-1, keepdim=True)
        membership = points.new_zeros(*points.shape[:-1], cluster_count).scatter_(-1, nearest, 1.0).mT
        sizes = membership.sum(-1, keepdim=True)
        centroids = torch.where(sizes > 0, membership @ points / sizes.clamp(min=1), centroids)
    return centroids
