import pytest
import torch

from coseg_torch.features.motion import find_temporal_neighbors


@pytest.mark.parametrize(("shift", "expected"), [(3, [0, 1, 2]), (4, [-1, -1, -1]), (5, [1, 2, 3])])
def test_temporal_neighbor_requires_more_than_half_overlap(shift, expected):
    labels = torch.arange(4).repeat_interleave(8).expand(1, 8, 32).short()
    flow = torch.tensor([float(shift), 0]).expand(1, 8, 32, 2)
    assert find_temporal_neighbors(labels, labels, flow, torch.full((1, 4), 64.0))[0, :3].tolist() == expected
