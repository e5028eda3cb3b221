from itertools import product

import pytest
import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from coseg_torch.segmentation.graph_cut import Edges, label_components, solve_min_cut


def make_random_edges(seed, node_count, edge_count):
    torch.manual_seed(seed)
    first = torch.randint(node_count, (edge_count,))
    return Edges(first, (first + torch.randint(1, node_count, (edge_count,))) % node_count, torch.rand(edge_count))


@pytest.mark.parametrize("seed", range(25))
def test_min_cut_agrees_with_brute_force(seed, device):
    edges = make_random_edges(seed, 9, 4 + seed)
    unary = torch.randn(9) * (1 + seed % 3)

    def compute_energy(labels):
        return (labels[:, edges.first] != labels[:, edges.second]).float() @ edges.weight - labels.float() @ unary

    actual = solve_min_cut(unary.to(device), Edges(*(part.to(device) for part in vars(edges).values()))).cpu()
    expected = compute_energy(torch.tensor(list(product((False, True), repeat=9)))).min()
    assert float(compute_energy(actual[None])) == pytest.approx(float(expected), abs=1e-5)


@pytest.mark.parametrize(("unary", "weight"), [(torch.nan, 1), (1, torch.nan), (1, torch.inf), (1, -1)])
def test_non_finite_values_and_negative_weights_are_rejected(unary, weight):
    with pytest.raises(ValueError, match="finite"):
        solve_min_cut(
            torch.tensor([unary, -1.0]), Edges(torch.tensor([0]), torch.tensor([1]), torch.tensor([float(weight)]))
        )


@pytest.mark.parametrize("seed", range(10))
def test_components_agree_with_scipy(seed):
    edges = make_random_edges(seed, 60, 90)
    mask = torch.rand(1, 60) < 0.7
    inner = edges.select_edges(mask[0, edges.first] & mask[0, edges.second])
    matrix = coo_array((inner.weight.numpy() + 1, (inner.first.numpy(), inner.second.numpy())), (60, 60))
    expected, actual = (
        torch.from_numpy(connected_components(matrix, directed=False)[1]),
        label_components(mask, edges)[0],
    )
    assert torch.equal(actual[:, None] == actual, expected[:, None] == expected)
