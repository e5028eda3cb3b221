import numpy as np
import torch

from coseg_torch.features.superpixel_statistics import compute_superpixel_statistics
from coseg_torch.features.superpixels import tensor_slic


def test_statistics_match_a_naive_implementation(make_texture):
    images = torch.from_numpy(make_texture(0, (48, 32)))[None]
    superpixels = compute_superpixel_statistics(images, tensor_slic(images))
    labels = superpixels.labels[0].numpy()
    pairs = np.concatenate([np.stack([a[:-1], a[1:]], -1).reshape(-1, 2) for a in (labels, labels.T)])
    for label in np.unique(labels):
        assert superpixels.area[0, label] == (labels == label).sum()
        expected_centroid = np.argwhere(labels == label).mean(0)[::-1]
        np.testing.assert_allclose(superpixels.centroid[0, label], expected_centroid, atol=1e-4)
        neighbors, lengths = superpixels.neighbors[0, label].tolist(), superpixels.border_length[0, label]
        for neighbor, length in zip(neighbors, lengths, strict=True):
            assert length == (neighbor != label) * (np.sort(pairs) == sorted((label, neighbor))).all(1).sum()
