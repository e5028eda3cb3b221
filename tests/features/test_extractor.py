import numpy as np
import pytest
import torch

from coseg_torch import InputError
from coseg_torch.features.extractor import load_feature_extractor, resolve_feature_settings
from coseg_torch.features.shot_detection import find_cuts
from coseg_torch.settings import FeatureSettings, Settings


def test_temporal_neighbors_and_anchors_do_not_cross_a_cut(make_texture, device):
    images = make_texture(0, max_color=(255, 120, 90)), make_texture(1, max_color=(60, 160, 255))
    frames = [np.roll(image, step, 1) for image in images for step in range(4)]
    settings = Settings.from_preset("paper", flow="dis", superpixel_count=300).features
    clip = load_feature_extractor(settings, device, None)(frames, [0] * 4 + [1] * 4, {})
    assert find_cuts(frames) == [4]
    assert (clip.temporal_neighbors[3, :, 1] < 0).all() and (clip.temporal_neighbors[4, :, 0] < 0).all()
    assert (clip.temporal_neighbors[2] >= 0).float().mean() > 0.5
    before, after = (set(clip.anchors.keyframe_index[t][clip.anchors.weight[t].amax(0) > 0].tolist()) for t in (3, 4))
    assert before and after and not before & after


@pytest.mark.parametrize("descriptors", ["texture", "colour"])
def test_handcrafted_features_do_not_depend_on_the_batch(descriptors, make_texture):
    """Otherwise a run that recomputes part of its cache would give different masks."""
    settings = FeatureSettings(descriptors=descriptors, whole_patches=77)
    extractor = load_feature_extractor(settings, torch.device("cpu"), None)
    frames = [make_texture(seed) for seed in range(6)]
    batched, separate = extractor.encode_frames(frames), [extractor.encode_frames([frame]) for frame in frames]
    assert torch.equal(batched.tokens, torch.cat([feature_map.tokens for feature_map in separate]))
    assert torch.equal(batched.objectness, torch.cat([feature_map.objectness for feature_map in separate]))


@pytest.mark.parametrize("descriptors", ["sift", None, ["texture"]])
def test_unknown_encoder_is_rejected_with_the_valid_names(descriptors):
    with pytest.raises(InputError, match=r"descriptors must be one of .*texture, colour.*, not"):
        resolve_feature_settings(FeatureSettings(descriptors=descriptors), torch.device("cpu"))
