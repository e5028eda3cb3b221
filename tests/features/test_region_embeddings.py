import pytest
import torch
import torch.nn.functional as F

from coseg_torch.features.patch_features import PatchFeatureMap, quantize_features
from coseg_torch.features.region_embeddings import pool_regions, select_novel_frames


def make_feature_map(class_ids, seed, noise=0.03):
    descriptors = F.one_hot(class_ids, 64) + noise * torch.randn(100, 64, generator=torch.Generator().manual_seed(seed))
    return PatchFeatureMap(quantize_features(F.normalize(descriptors)).view(1, 10, 10, 64), None, None)


@pytest.mark.parametrize("noise", [0, 0.03])
def test_small_object_keeps_its_own_embedding(noise, device):
    class_ids = torch.arange(100) // 50
    class_ids[33:35] = 2
    feature_map = PatchFeatureMap(make_feature_map(class_ids, 0, noise).tokens.to(device), None, None)
    regions = pool_regions(F.one_hot(class_ids).float().view(10, 10, 3).to(device), feature_map)
    assert regions.to_patches(regions.get_embeddings()).argmax(1).tolist() == class_ids.tolist()
    assert regions.average_patches(torch.ones(100, device=device)).tolist() == [1] * len(regions.tokens)


def test_only_frames_with_new_content_are_selected():
    background = torch.arange(100) % 3
    frames = [make_feature_map(background.masked_fill((torch.arange(100) < 10) & (n == 1), 9), n) for n in range(9)]
    assert select_novel_frames(frames, []) == [4, 1]
    assert select_novel_frames(frames, [frames[1]]) == []
