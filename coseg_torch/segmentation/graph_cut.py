"""Pairwise edges between superpixels (Eq. 12), the minimum cut, and connected components."""

from dataclasses import dataclass

import maxflow
import torch
from torch import Tensor

from coseg_torch.features.superpixel_statistics import Superpixels
from coseg_torch.features.superpixels import CELL_SIZE
from coseg_torch.utils.tensor_ops import gather_per_frame, weighted_mean

_MIN_EDGE_AFFINITY = 0.05
"""The affinity of adjacent superpixels of very different colors."""
_REDUCTION_PASSES = 3
"""Passes that fix nodes' labels before the max-flow solver runs."""
_POINTER_JUMPS = 5
"""Pointer-jumping steps between two convergence checks, each of which synchronizes with the host."""


@dataclass(frozen=True)
class Edges:
    """E undirected edges between nodes, which are indices into the flattened superpixels."""

    first: Tensor
    second: Tensor
    """Each int64 [E]."""
    weight: Tensor
    """float32 [E]: the cost of giving the two nodes different labels."""

    def __add__(self, other: "Edges") -> "Edges":
        return Edges(*(torch.cat(pair) for pair in zip(vars(self).values(), vars(other).values(), strict=True)))

    def __mul__(self, factor: float) -> "Edges":
        return Edges(self.first, self.second, self.weight * factor)

    def aggregate_neighbors(self, values: Tensor) -> Tensor:
        """Sum, for each node, its neighbors' `values`, float32 [N], times the edge weights."""
        total = torch.zeros_like(values).scatter_add_(0, self.first, self.weight * values.gather(0, self.second))
        return total.scatter_add_(0, self.second, self.weight * values.gather(0, self.first))

    def select_edges(self, mask: Tensor) -> "Edges":
        """Keep the edges where `mask`, bool [E], is True."""
        indices = mask.nonzero()[:, 0]
        return Edges(*(values.gather(0, indices) for values in vars(self).values()))


def build_spatial_edges(superpixels: Superpixels) -> Edges:
    """Eq. 12 on the T·S `superpixels`: color distances scaled by their frame's mean, weighted by border length."""
    frame_count, superpixel_count = superpixels.area.shape
    border_length, color = superpixels.border_length.float(), superpixels.color
    distance = (gather_per_frame(color, superpixels.neighbors) - color[:, :, None]).square_().sum(3)
    scale = weighted_mean(distance, border_length, (1, 2), keepdim=True) + 1
    weight = (_MIN_EDGE_AFFINITY + torch.exp(-distance / scale)) * border_length / CELL_SIZE
    nodes = torch.arange(frame_count * superpixel_count, device=color.device).view(frame_count, superpixel_count, 1)
    neighbors = nodes[:, :1] + superpixels.neighbors
    directed = Edges(nodes.expand_as(neighbors).flatten(), neighbors.flatten(), weight.flatten())
    return directed.select_edges((neighbors > nodes).flatten())


def solve_min_cut(unary: Tensor, edges: Edges) -> Tensor:
    """Minimize Eq. 1 exactly.

    A node whose unary term outweighs all its edges has a fixed label. Removing those nodes on the device leaves
    PyMaxflow a much smaller graph.

    Args:
        unary: Each node's background cost minus its foreground cost, float32 of any shape.
        edges: Pairwise costs, with indices into the flattened `unary`.

    Returns:
        The foreground, bool, of the shape of `unary`.

    Raises:
        ValueError: If a value is not finite or an edge weight is negative, which can hang the solver.
    """
    if not (unary.isfinite().all() & edges.weight.isfinite().all() & (edges.weight >= 0).all()):
        raise ValueError("unary must be finite, and edges.weight finite and non-negative")
    shape, unary = unary.shape, unary.flatten()
    for _ in range(_REDUCTION_PASSES):
        is_fixed = unary.abs() > edges.aggregate_neighbors(torch.ones_like(unary))
        unary = unary + edges.aggregate_neighbors(unary.sign() * is_fixed) * ~is_fixed
        edges = edges.select_edges(~(is_fixed[edges.first] | is_fixed[edges.second]))
    labels = unary > 0
    if len(edges.weight):
        free_nodes, endpoints = torch.stack([edges.first, edges.second]).unique(return_inverse=True)
        terminal_weights, edge_weights = unary[free_nodes].double().cpu().numpy(), edges.weight.double().cpu().numpy()
        graph = maxflow.Graph[float](len(terminal_weights), len(edge_weights))
        nodes = graph.add_nodes(len(terminal_weights))
        graph.add_edges(*endpoints.cpu().numpy(), edge_weights, edge_weights)
        graph.add_grid_tedges(nodes, (-terminal_weights).clip(min=0), terminal_weights.clip(min=0))
        graph.maxflow()
        labels[free_nodes] = torch.from_numpy(graph.get_grid_segments(nodes)).to(labels.device)
    return labels.view(shape)


def label_components(mask: Tensor, edges: Edges) -> Tensor:
    """Label the connected components of a superpixel mask.

    Args:
        mask: bool [T, S].
        edges: Adjacency. No edge may join two frames.

    Returns:
        The lowest superpixel index of each superpixel's component, int64 [T, S]; its own index outside `mask`.
    """
    inner = edges.select_edges(mask.flatten()[edges.first] & mask.flatten()[edges.second])
    members, endpoints = torch.stack([inner.first, inner.second]).unique(return_inverse=True)
    parents = torch.arange(len(members), device=mask.device)
    while not torch.equal(*(endpoint_parents := parents[endpoints])):
        parents = parents.scatter_reduce(0, endpoint_parents.amax(0), endpoint_parents.amin(0), "amin")
        for _ in range(_POINTER_JUMPS):
            parents = parents[parents]
    roots = torch.arange(mask.numel(), device=mask.device).scatter_(0, members, members[parents])
    return roots.view(mask.shape) % mask.shape[1]
