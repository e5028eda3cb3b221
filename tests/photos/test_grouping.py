import pytest
import torch

from coseg_torch.photos.grouping import group_by_similarity


@pytest.mark.parametrize("seed", range(5))
def test_every_photo_is_in_one_bounded_group(seed):
    generator = torch.Generator().manual_seed(seed)
    embeddings = torch.randn(17 + 31 * seed, 8, generator=generator) * seed  # all equal for seed 0
    groups = group_by_similarity(embeddings, 10)
    assert sorted(row for group in groups for row in group) == list(range(len(embeddings)))
    assert all(5 <= len(group) <= 10 and group == sorted(group) for group in groups)


def test_similar_photos_share_a_group():
    cluster_ids = torch.arange(24) % 2
    embeddings = cluster_ids[:, None] + 0.05 * torch.randn(24, 8, generator=torch.Generator().manual_seed(0))
    assert all(len(cluster_ids[group].unique()) == 1 for group in group_by_similarity(embeddings, 12))
