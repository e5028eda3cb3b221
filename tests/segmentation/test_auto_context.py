import numpy as np
import pytest
import torch

from benchmarks import reference
from coseg_torch.features.superpixel_statistics import compute_superpixel_statistics
from coseg_torch.features.superpixels import tensor_slic
from coseg_torch.segmentation import auto_context


@pytest.mark.parametrize("seed", range(3))
def test_context_agrees_with_naive_loops(seed, device):
    torch.manual_seed(seed)
    images = torch.randint(256, (3, 32, 48, 3), dtype=torch.uint8).to(device)
    superpixels = compute_superpixel_statistics(images, tensor_slic(images))
    probability, links = torch.rand(3, 24), torch.randint(-1, 24, (3, 24, 2))
    links[0, :, 0] = links[-1, :, 1] = -1
    temporal_neighbors = auto_context.flatten_temporal_neighbors(links.to(device))
    actual = auto_context.compute_context_features(
        probability.to(device), auto_context.build_sampling_structure(superpixels), temporal_neighbors
    ).cpu()
    offsets, labels, centroids = (
        auto_context.build_sampling_offsets(32, 48),
        superpixels.labels.cpu(),
        superpixels.centroid.cpu(),
    )
    assert len(offsets) == 41

    def sample_context(frame, superpixel):
        x, y = (int(value + 0.5) for value in centroids[frame, superpixel])
        sampled_labels = [
            labels[frame, min(max(y + dy, 0), 31), min(max(x + dx, 0), 47)] for dx, dy in offsets.tolist()
        ]
        return [int((probability[frame, int(other)] * 255).round()) for other in sampled_labels]

    for frame, superpixel in np.ndindex(3, 24):
        current = sample_context(frame, superpixel)
        before, after = (
            sample_context(frame + step, int(link)) if link >= 0 else current
            for step, link in zip((-1, 1), links[frame, superpixel], strict=True)
        )
        assert actual[frame * 24 + superpixel].tolist() == before + current + after
    structure = reference.build_sampling_structure(labels.numpy(), centroids.numpy(), offsets.numpy())
    assert (
        actual.numpy()
        == reference.compute_context_features(probability.numpy(), structure, temporal_neighbors.cpu().numpy())
    ).all()


def test_mutual_temporal_neighbors_get_one_edge():
    links = torch.tensor([[[-1, 0], [-1, -1]], [[0, -1], [1, -1]]])
    edges = auto_context.build_temporal_edges(
        torch.zeros(4, 123, dtype=torch.uint8), auto_context.flatten_temporal_neighbors(links)
    )
    assert sorted(zip(edges.first.tolist(), edges.second.tolist(), strict=True)) == [(0, 2), (3, 1)]


@pytest.mark.parametrize("seed", range(3))
def test_track_averages_agree_with_naive_traversal(seed, device):
    torch.manual_seed(seed)
    values, links = torch.rand(7, 5), torch.randint(-1, 5, (7, 5, 2))
    links[0, :, 0] = links[-1, :, 1] = -1
    actual = auto_context.average_along_tracks(
        values.to(device), auto_context.flatten_temporal_neighbors(links.to(device)), 3
    ).cpu()
    for start in np.ndindex(7, 5):
        track_values = [values[start]]
        for direction, step in enumerate((-1, 1)):
            frame, superpixel = start
            for _ in range(3):
                if (link := links[frame, superpixel, direction]) >= 0:
                    frame, superpixel = frame + step, link
                track_values.append(values[frame, superpixel])
        assert actual[start] == pytest.approx(np.mean(track_values), abs=1e-6)
