from itertools import islice, product

import numpy as np
import pytest
import torch
from scipy.optimize import minimize
from scipy.special import entr

from coseg_torch.photos.belief_propagation import (
    VariationalProgram,
    compute_concave_entropy_weight,
    iter_block_ascent,
    solve_program,
)
from coseg_torch.segmentation.graph_cut import Edges


def make_edges(pairs, weight):
    first, second = torch.tensor(pairs, dtype=torch.long).view(-1, 2).T
    return Edges(first, second, torch.as_tensor(weight, dtype=torch.float64))


def make_loopy_program(seed):
    """Make three photos, each a triangle of parts, with matches between them."""
    rng = np.random.default_rng(seed)
    intra_edges = make_edges(
        [(3 * p + a, 3 * p + (a + 1) % 3) for p in range(3) for a in range(3)], rng.uniform(0, 2, 9)
    )
    inter_edges = make_edges([(0, 3), (0, 6), (1, 4), (4, 7), (5, 8), (3, 6)], np.ones(6))
    entropy = torch.full((9,), compute_concave_entropy_weight(inter_edges, 9), dtype=torch.float64)
    return VariationalProgram(
        torch.tensor(2 * rng.normal(size=9)), intra_edges, inter_edges, torch.arange(9) // 3, entropy, 0.5
    )


def compute_pairwise_tables(program, marginals, joint):
    """Return bᵢⱼ [E, 4] from the parts' marginals and the `joint` probability that both endpoints are 1."""
    first, second = marginals[program.intra_edges.first.numpy()], marginals[program.intra_edges.second.numpy()]
    return np.stack([1 - first - second + joint, second - joint, first - joint, joint], 1)


def compute_objective(program, marginals, pairs):
    """Evaluate Eq. 2 directly."""
    first, second = marginals[program.inter_edges.first.numpy()], marginals[program.inter_edges.second.numpy()]
    return (
        marginals @ program.potentials.numpy()
        - (pairs[:, 1] + pairs[:, 2]) @ program.intra_edges.weight.numpy()
        + (first * second + (1 - first) * (1 - second)).sum()
        + (entr(marginals) + entr(1 - marginals)) @ program.part_entropy_weights.numpy()
        + program.edge_entropy_weight * entr(pairs.clip(0)).sum()
    )


def to_probabilities(belief, blocks):
    return belief.sigmoid().numpy(), torch.cat([block.compute_edge_beliefs() for block in blocks]).flatten(1).numpy()


@pytest.mark.parametrize("seed", range(6))
def test_bethe_beliefs_on_a_tree_equal_the_marginals(seed):
    rng = np.random.default_rng(seed)
    tree = make_edges([(int(rng.integers(node)), node) for node in range(1, 8)], rng.uniform(0, 2, 7))
    potential, degree = torch.tensor(rng.normal(size=8)), torch.cat([tree.first, tree.second]).bincount()
    beliefs = solve_program(
        VariationalProgram(potential, tree, make_edges([], []), torch.zeros(8), 1.0 - degree.double(), 1.0), 1e-10
    )
    labels = torch.tensor(list(product((0.0, 1.0), repeat=8)), dtype=torch.float64)
    joint = (labels @ potential - (labels[:, tree.first] - labels[:, tree.second]).abs() @ tree.weight).softmax(0)
    torch.testing.assert_close(beliefs.sigmoid(), joint @ labels)


@pytest.mark.parametrize("seed", range(4))
def test_any_initialization_converges_to_the_slsqp_optimum(seed):
    program = make_loopy_program(seed)
    reference = minimize(
        lambda x: -compute_objective(program, x[:9], compute_pairwise_tables(program, x[:9], x[9:])),
        np.repeat([0.5, 0.25], 9),
        method="SLSQP",
        bounds=[(1e-9, 1 - 1e-9)] * 18,
        constraints={"type": "ineq", "fun": lambda x: compute_pairwise_tables(program, x[:9], x[9:]).ravel() - 1e-9},
        options={"ftol": 1e-12, "maxiter": 500},
    )
    for initial_beliefs in torch.tensor(np.random.default_rng(seed).normal(size=(3, 9)) * 8):
        marginals, pairs = to_probabilities(*list(iter_block_ascent(program, initial_beliefs, 1e-8))[-1])
        np.testing.assert_allclose(marginals, reference.x[:9], atol=1e-3)
        assert compute_objective(program, marginals, pairs) == pytest.approx(-reference.fun, abs=1e-5)
        np.testing.assert_allclose(
            pairs, compute_pairwise_tables(program, marginals, pairs[:, 3]), atol=1e-6
        )  # the marginal constraints


@pytest.mark.parametrize("seed", range(4))
def test_objective_is_nondecreasing_across_block_updates(seed):
    program = make_loopy_program(seed)
    steps = islice(
        iter_block_ascent(program, torch.full((9,), 5.0, dtype=torch.float64), 1e-10), 2, None
    )  # once all are feasible
    values = [compute_objective(program, *to_probabilities(*step)) for step in steps]
    assert (np.diff(values) > -1e-7).all() and values[-1] > values[0]


@pytest.mark.parametrize("seed", range(6))
def test_entropy_weight_tightly_bounds_the_largest_eigenvalue(seed):
    adjacency = np.triu(np.random.default_rng(seed).random((30, 30)) < 0.1, 1)
    inter_edges = make_edges(np.argwhere(adjacency).tolist(), np.ones(adjacency.sum()))
    largest = np.linalg.eigvalsh(adjacency + adjacency.T * 1.0)[-1]
    assert largest < compute_concave_entropy_weight(inter_edges, 30) < 1.1 * largest


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_cuda_matches_cpu():
    program = make_loopy_program(0)
    intra_edges, inter_edges = (
        Edges(*(part.cuda() for part in vars(e).values())) for e in (program.intra_edges, program.inter_edges)
    )
    on_gpu = VariationalProgram(
        program.potentials.cuda(),
        intra_edges,
        inter_edges,
        program.block_ids.cuda(),
        program.part_entropy_weights.cuda(),
        0.5,
    )
    torch.testing.assert_close(solve_program(on_gpu, 1e-8).cpu(), solve_program(program, 1e-8))
