from dataclasses import replace

import pytest
import torch

from coseg_torch.classification.category_model import CategoryModel
from coseg_torch.classification.frame_labels import FrameLabel
from coseg_torch.classification.pseudo_labels import LabeledFrame, compute_pseudo_labels
from coseg_torch.classification.training import PatchTargets, UnlabeledFrames, train_category
from coseg_torch.classification.whitening import FeatureWhitener
from coseg_torch.demo import GREEN, Actor, Shot, make_linear_trajectory, render_video
from coseg_torch.features.clip import index_fields
from coseg_torch.features.extractor import load_feature_extractor
from coseg_torch.features.patch_features import encode_boxes
from coseg_torch.results import jaccard
from coseg_torch.segmentation.clip_segmentation import segment_without_keyframes
from coseg_torch.segmentation.initial_maps import CategoryTask, build_energy, plan_category
from coseg_torch.settings import Settings

CPU = torch.device("cpu")
SETTINGS = Settings.from_preset("paper", superpixel_count=400)
FRAME_COUNT = 6


@pytest.fixture(scope="module")
def video():
    fish = Actor("fish", make_linear_trajectory(0.55, 0.46, 0.45, 0.5), -0.44)
    return render_video([Shot([fish], GREEN, pan=-1)], frame_count=FRAME_COUNT)


@pytest.fixture(scope="module")
def extractor():
    return load_feature_extractor(SETTINGS.features, CPU, None)


@pytest.fixture(scope="module")
def clip(video, extractor):
    return extractor(list(video.pixels), [0, 0, 1, 1, 1, 1], {})


@pytest.fixture(scope="module")
def task(video, clip):
    feature_map = clip.feature_maps[0]
    whitener = FeatureWhitener.fit(feature_map.get_descriptors())
    mask = torch.from_numpy(video.get_masks("fish")[int(clip.keyframe_indices[0])])
    frame = LabeledFrame(index_fields(feature_map, slice(1)), FrameLabel(True, "mask", mask), 0)
    targets = [PatchTargets.from_pseudo_label(frame, compute_pseudo_labels([frame], whitener).weights[0])]
    category = train_category(targets, [UnlabeledFrames(feature_map, 0)], whitener, False, SETTINGS.loop, 0)
    return CategoryTask(CategoryModel((category,)), 0, {}, False, SETTINGS)


@pytest.mark.parametrize("all_present", [False, True])
def test_requested_crops_affect_the_result_and_leave_the_plan_unchanged(video, extractor, clip, task, all_present):
    plan = plan_category(clip, replace(task, all_present=all_present))
    request = plan.crop_request
    center = (request.centers * request.weights[..., None]).sum((0, 1)) / request.weights.sum()
    assert center.tolist() == pytest.approx([0.5, 0.5], abs=0.15)

    images = [video.pixels[offset] for offset in clip.keyframe_indices.tolist()]
    crops = encode_boxes(images, [(0.2, 0.2, 0.8, 0.8)] * len(images), (8, 12), extractor.image_encoder, CPU)
    before, cropped, after = (build_energy(plan, one).run_round(None).logits for one in ((), (crops,), ()))
    assert not torch.equal(before, cropped) and torch.equal(before, after)


def test_masks_without_keyframes_have_the_requested_size(video, clip, task):
    result = segment_without_keyframes(build_energy(plan_category(clip, task)), (), list(video.pixels), (512, 288))
    assert min(map(jaccard, result.masks, video.get_masks("fish").repeat(2, 1).repeat(2, 2))) > 0.7
