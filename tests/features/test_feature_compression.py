import pytest
import torch
import torch.nn.functional as F

from coseg_torch.features.feature_compression import compress_feature_map, decompress_feature_map
from coseg_torch.features.patch_features import PatchFeatureMap, quantize_features


@pytest.mark.parametrize("grid", [(4, 4), (13, 23), (24, 30)], ids=str)
@pytest.mark.parametrize("cluster_count", [1, 12])
def test_every_patch_survives_including_a_single_outlier(grid, cluster_count):
    generator, patch_count = torch.Generator().manual_seed(0), grid[0] * grid[1]
    descriptors = torch.randn(cluster_count, 384, generator=generator)[torch.arange(patch_count) % cluster_count]
    descriptors += 0.1 * torch.randn(patch_count, 384, generator=generator)
    descriptors[5] = torch.randn(384, generator=generator)
    tokens = quantize_features(F.normalize(descriptors, dim=1)).view(1, *grid, 384)
    original = PatchFeatureMap(tokens, torch.ones(1, *grid), torch.tensor([[0.0, 0, 1, 1]]))
    compressed = compress_feature_map(original, 2.0)
    restored = decompress_feature_map(compressed)
    assert restored.tokens.shape == tokens.shape and len(compressed.patch_factors) <= 16
    assert (restored.get_descriptors() * original.get_descriptors()).sum(1).min() > 0.98
