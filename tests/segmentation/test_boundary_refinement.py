import cv2
import numpy as np
import pytest
import torch

from coseg_torch.features.clip import concatenate_fields
from coseg_torch.features.superpixel_statistics import compute_superpixel_statistics
from coseg_torch.results import jaccard
from coseg_torch.segmentation.boundary_refinement import refine_masks


def refine_mask(pixels, superpixels, logits, size):
    return refine_masks([pixels], superpixels, logits[None], size)[0]


def make_disc(x=130, scale=1):
    return cv2.circle(np.zeros((192 * scale, 256 * scale), np.uint8), (x * scale, 90 * scale), 43 * scale, 1, -1) > 0


def render_image(mask):
    return np.where(mask[..., None], (220, 40, 40), (40, 120, 60)).astype(np.uint8)


def make_square_superpixels(device):
    """Square superpixels, which ignore the disc's edge, and their logits."""
    labels = torch.arange(12 * 16).view(1, 12, 16).repeat_interleave(8, 1).repeat_interleave(8, 2).short()
    small = torch.from_numpy(cv2.resize(render_image(make_disc()), (128, 96), interpolation=cv2.INTER_AREA))
    coverage = cv2.resize(make_disc().astype(np.float32), (16, 12), interpolation=cv2.INTER_AREA)
    return compute_superpixel_statistics(small[None].to(device), labels.to(device)), torch.tensor(
        coverage > 0.5
    ).flatten() * 6.0 - 3


@pytest.mark.parametrize("scale", [1, 3])
def test_boundary_moves_to_the_image_edge(scale, device):
    superpixels, logits = make_square_superpixels(device)
    coarse_mask = (logits > 0).view(12, 16).numpy().repeat(16, 0).repeat(16, 1)
    mask = refine_mask(render_image(make_disc()), superpixels, logits.to(device), (256 * scale, 192 * scale))
    assert jaccard(coarse_mask, make_disc()) < 0.9 < 0.96 < jaccard(mask, make_disc(scale=scale))


def test_mask_is_empty_exactly_when_no_logit_is_positive():
    superpixels, _ = make_square_superpixels("cpu")
    logits = torch.full((192,), -9.0)
    assert not refine_mask(render_image(make_disc()), superpixels, logits, (256, 192)).any()
    logits[0] = 0.2
    assert refine_mask(render_image(make_disc()), superpixels, logits, (256, 192)).any()


def test_batched_frames_are_refined_independently():
    superpixels, logits = make_square_superpixels("cpu")
    images, batch_logits = (
        [render_image(make_disc(x)) for x in (130, 122, 136)],
        torch.stack([logits, -logits, logits - 9]),
    )
    batch_masks = refine_masks(images, concatenate_fields([superpixels] * 3), batch_logits, (256, 192))
    for pixels, frame_logits, mask in zip(images, batch_logits, batch_masks, strict=True):
        assert (refine_mask(pixels, superpixels, frame_logits, (256, 192)) == mask).all()


def test_negative_votes_do_not_empty_a_mask_that_the_cut_kept():
    superpixels, logits = make_square_superpixels("cpu")
    (mask,) = refine_masks([render_image(make_disc())], superpixels, logits[None], (256, 192), -torch.ones(1, 96, 128))
    assert mask.any()


def test_votes_keep_a_part_that_is_thinner_than_a_superpixel():
    (superpixels, logits), expected = make_square_superpixels("cpu"), make_disc()
    expected[88:92, 170:240] = True
    votes = torch.from_numpy(expected[::2, ::2] * 2.0 - 1).float()
    (mask,) = refine_masks([render_image(expected)], superpixels, logits[None], (256, 192), votes[None])
    assert mask[89:91, 175:235].all() and jaccard(mask, expected) > 0.95
