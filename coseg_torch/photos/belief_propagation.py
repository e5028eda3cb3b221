"""Convex belief propagation with the cross-image term: Eq. 2 and Claim 1 of Averbuch-Elor et al.'s supplement.

Labels are binary, so every belief, potential and message is a scalar: the foreground logit.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from coseg_torch.segmentation.graph_cut import Edges

_POWER_ITERATIONS = 16
_EIGENVALUE_MARGIN = 1.01
"""Claim 1 needs a strict inequality."""


@dataclass(frozen=True)
class VariationalProgram:
    """Eq. 2 over N parts."""

    potentials: Tensor
    """[N]: θᵢ(1) − θᵢ(0)."""
    intra_edges: Edges
    """Edges within a photo. θᵢⱼ is minus the weight where the labels differ, and 0 where they agree."""
    inter_edges: Edges
    """E_b, the edges between photos, with weights of 1."""
    block_ids: Tensor
    """[N]: parts of one block are solved together. `intra_edges` stay inside a block, and `inter_edges` leave it."""
    part_entropy_weights: Tensor
    """[N]: cᵢ."""
    edge_entropy_weight: float
    """cᵢⱼ."""


def compute_concave_entropy_weight(inter_edges: Edges, part_count: int) -> float:
    """Claim 1: return a cᵢ just above the largest eigenvalue of the cross-image adjacency A, and at least 1.

    For any positive x, the largest (Ax)ᵢ / xᵢ bounds that eigenvalue from above. Power iteration tightens the bound.
    """
    vector = inter_edges.weight.new_ones(part_count)
    for _ in range(_POWER_ITERATIONS):
        vector = vector + inter_edges.aggregate_neighbors(vector)
        vector = (vector / vector.max()).clamp(min=1e-30)
    return max(1.0, _EIGENVALUE_MARGIN * float((inter_edges.aggregate_neighbors(vector) / vector).max()))


class Block:
    """The parts of one block and the messages between them, which warm-start each subsequent solution."""

    def __init__(self, program: VariationalProgram, is_member: Tensor, initial_beliefs: Tensor) -> None:
        self.part_indices, local_indices = is_member.nonzero()[:, 0], is_member.cumsum(0) - 1
        edges = program.intra_edges.select_edges(is_member[program.intra_edges.first])
        self.edge_entropy_weight = program.edge_entropy_weight
        self.endpoints = local_indices[torch.stack([edges.first, edges.second])]
        self.coupling = edges.weight / self.edge_entropy_weight
        degree = torch.bincount(self.endpoints.flatten(), minlength=len(self.part_indices))
        self.entropy_weights = program.part_entropy_weights[self.part_indices] + self.edge_entropy_weight * degree
        self.outgoing = initial_beliefs[self.part_indices][self.endpoints]
        """[2, E]: the multipliers of the marginal constraints at each endpoint of each edge, divided by cᵢⱼ."""

    def solve_beliefs(self, potentials: Tensor, tolerance: float, max_iterations: int) -> Tensor:
        """Eq. 1: return the optimal beliefs of the block's parts, once no message changes by more than `tolerance`.

        All parts update in parallel. That is exact block descent on the dual over the graph's bipartite double cover,
        whose unique optimum is two copies of this graph's, so it converges without damping.
        """
        endpoints = self.endpoints.flatten()
        for _ in range(max_iterations):
            opposite = self.outgoing.flip(0)
            incoming = F.softplus(opposite + self.coupling) - F.softplus(opposite - self.coupling) - self.coupling
            totals = potentials.scatter_add(0, endpoints, incoming.flatten() * self.edge_entropy_weight)
            beliefs = totals / self.entropy_weights
            previous, self.outgoing = self.outgoing, beliefs.gather(0, endpoints).view_as(incoming) - incoming
            if not ((self.outgoing - previous).abs_() > tolerance).any():
                break
        return beliefs

    def compute_edge_beliefs(self) -> Tensor:
        """Return bᵢⱼ as probabilities [E, 2, 2], indexed by the labels of the first and second endpoints."""
        first, second = self.outgoing
        scores = torch.stack([torch.zeros_like(first), second - self.coupling, first - self.coupling, first + second])
        return scores.softmax(0).T.unflatten(1, (2, 2))


def iter_block_ascent(
    program: VariationalProgram, initial_beliefs: Tensor, tolerance: float, max_iterations: int = 1000
) -> Iterator[tuple[Tensor, list[Block]]]:
    """Run block coordinate ascent on Eq. 2. Yield the beliefs [N] and the blocks after solving each block."""
    blocks = [Block(program, program.block_ids == block_id, initial_beliefs) for block_id in program.block_ids.unique()]
    beliefs = initial_beliefs
    for _ in range(max_iterations):
        previous = beliefs
        for block in blocks:
            # With the other photos fixed, Σ bᵢ(y) bⱼ(y) is linear in bᵢ, with a slope of 2 bⱼ(1) − 1.
            potentials = program.potentials + program.inter_edges.aggregate_neighbors((beliefs / 2).tanh())
            block_beliefs = block.solve_beliefs(potentials[block.part_indices], tolerance, max_iterations)
            beliefs = beliefs.index_copy(0, block.part_indices, block_beliefs)
            yield beliefs, blocks
        if (beliefs - previous).abs().max() <= tolerance:
            return


def solve_program(program: VariationalProgram, tolerance: float = 0.01) -> Tensor:
    """Return the optimal beliefs [N] of Eq. 2."""
    return deque(iter_block_ascent(program, torch.zeros_like(program.potentials), tolerance), maxlen=1)[0][0]
