import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks import reference
from coseg_torch.classification.mil_boost import find_best_stump, predict_margins, train_booster
from coseg_torch.classification.noisy_or import compute_log_likelihood


def make_problem(seed, noise=60.0, count=4000):
    """Instances on a ring, in long runs of one class, with three noisy features. Also returns their true classes."""
    generator = torch.Generator().manual_seed(seed)
    truth = torch.arange(count) // 100 % 2 == 0
    features = (100 + 50 * truth + noise * torch.randn(3, count, generator=generator)).clamp(0, 255).byte()
    neighbors = (torch.arange(count) + torch.tensor([-4, -3, -2, -1, 1, 2, 3, 4])[:, None]) % count
    class_indices = [indices.nonzero()[:, 0] for indices in (truth, ~truth)]
    bags = torch.cat([indices[torch.randint(len(indices), (500, 2), generator=generator)] for indices in class_indices])
    return (features, torch.full((count,), -math.log(2)), neighbors, bags, torch.arange(1000) < 500), truth


@pytest.mark.parametrize("seed", range(5))
def test_stump_search_agrees_with_a_naive_loop(seed, device):
    rng = np.random.default_rng(seed)
    features, weights = rng.integers(0, 256, (4, 60)), rng.normal(size=60)

    def compute_gain(feature, threshold, polarity):
        return polarity * (np.where(features[feature] > threshold, 1, -1) * weights).sum()

    best = max(compute_gain(f, t, p) for f in range(4) for t in range(256) for p in (1, -1))
    actual = find_best_stump(torch.from_numpy(features).to(device), torch.from_numpy(weights).to(device))
    assert compute_gain(*(int(part) for part in actual)) == pytest.approx(best)


@pytest.mark.parametrize("seed", range(3))
def test_likelihood_never_decreases(seed):
    (features, initial_margins, neighbors, bags, is_positive), _ = make_problem(seed)
    booster, margins = train_booster(features, initial_margins, neighbors, bags, is_positive, 30)
    likelihoods = []
    for count in range(31):
        truncated = replace(booster, step_sizes=booster.step_sizes * (torch.arange(30) < count))
        likelihoods.append(
            float(
                compute_log_likelihood(
                    predict_margins(truncated, features, initial_margins, neighbors)[bags], is_positive
                )
            )
        )
    assert (np.diff(likelihoods) >= -1e-3).all()
    assert likelihoods[-1] > 0.6 * likelihoods[0]
    torch.testing.assert_close(predict_margins(booster, features, initial_margins, neighbors), margins)


def test_spatial_learners_solve_what_plain_milboost_cannot():
    (features, initial_margins, neighbors, bags, is_positive), _ = make_problem(0)
    (test_features, *_), truth = make_problem(1)

    def measure_accuracy(graph):
        margins = predict_margins(
            train_booster(features, initial_margins, graph, bags, is_positive, 60)[0],
            test_features,
            initial_margins,
            graph,
        )
        return ((margins > margins.median()) == truth).float().mean()

    assert measure_accuracy(None) < 0.8 < 0.9 < measure_accuracy(neighbors)


def test_training_agrees_with_the_numpy_reference(device):
    arguments, _ = make_problem(2)
    margins = train_booster(*(part.to(device) for part in arguments), 10)[1]
    expected = reference.train_booster(*(part.numpy() for part in arguments), 10)
    assert np.isclose(margins.cpu().numpy(), expected, atol=1e-3).mean() > 0.99


class HostSyncRecorder(TorchDispatchMode):
    """Records the operations that synchronize the host with a GPU, and the devices of all results."""

    def __init__(self):
        super().__init__()
        self.sync_operations, self.devices = [], set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags):
            is_integer_index = func == torch.ops.aten.index.Tensor and all(
                i is None or i.dtype != torch.bool for i in args[1]
            )
            self.sync_operations += [] if is_integer_index else [func]
        result = func(*args, **(kwargs or {}))
        self.devices |= {result.device.type} if isinstance(result, torch.Tensor) else set()
        return result


def test_training_never_synchronizes_with_the_host():
    with HostSyncRecorder() as control:
        float(torch.ones(3)[torch.ones(3) > 0].sum())
    assert len(control.sync_operations) == 2
    arguments, _ = make_problem(0)
    with HostSyncRecorder() as recorder:
        train_booster(*arguments, 3)
    assert recorder.sync_operations == []


def test_training_makes_no_tensor_on_another_device():
    arguments = [part.to("meta") for part in make_problem(0)[0]]
    with HostSyncRecorder() as recorder:
        train_booster(*arguments, 3)
    assert recorder.devices == {"meta"}


def test_prediction_without_neighbors_matches_training_margins():
    (features, initial_margins, _, bags, is_positive), _ = make_problem(3)
    booster, margins = train_booster(features, initial_margins, None, bags, is_positive, 20)
    torch.testing.assert_close(predict_margins(booster, features, initial_margins), margins)
