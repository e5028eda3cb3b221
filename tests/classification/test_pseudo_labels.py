from dataclasses import replace

import torch

from coseg_torch.classification.frame_labels import FrameLabel
from coseg_torch.classification.pseudo_labels import compute_pseudo_labels, select_common_regions


def assert_left_object_selected(collection, weights):
    for frame_weights in weights:
        assert (frame_weights > 0.5).nonzero()[:, 0].tolist() == list(range(100))[collection.LEFT_PATCHES]


def test_pseudo_labels_select_what_present_frames_share_and_absent_frames_lack(collection):
    target, distractor = collection.TARGET, collection.SALIENT_DISTRACTOR
    frames = [collection.make_frame(index, target, distractor, FrameLabel(True)) for index in range(3)]
    frames.append(collection.make_frame(3, None, distractor, FrameLabel(False)))
    pseudo_labels = compute_pseudo_labels(frames, collection.whitener)
    assert_left_object_selected(collection, pseudo_labels.weights[:3])
    assert pseudo_labels.ambiguous_index is None


def test_two_shared_objects_are_ambiguous_until_one_is_clicked(collection):
    classes = collection.TARGET, collection.OTHER_CLASS
    frames = [collection.make_frame(index, *classes, FrameLabel(True)) for index in range(2)]
    assert compute_pseudo_labels(frames, collection.whitener).ambiguous_index in (0, 1)
    click = FrameLabel(True, "click", (torch.arange(100) == 24).view(10, 10))
    pseudo_labels = compute_pseudo_labels([*frames, collection.make_frame(2, *classes, click)], collection.whitener)
    assert_left_object_selected(collection, pseudo_labels.weights)
    assert pseudo_labels.ambiguous_index is None


def test_common_regions_are_those_of_most_videos_unless_labeled_absent():
    descriptors, source_ids = torch.eye(3)[[0, 0, 0, 0, 1, 1, 2]], torch.tensor([0, 0, 0, 0, 1, 2, 2])
    assert select_common_regions(descriptors, source_ids, None).tolist() == [False] * 4 + [True, True, False]
    assert not select_common_regions(descriptors, source_ids, torch.eye(3)[1:2])[4:6].any()


def test_salient_object_beside_an_atypical_one_stays_out_of_its_pseudo_label(collection):
    frames = [collection.make_frame(index, collection.TARGET, None, FrameLabel(True)) for index in range(5)]
    frame = collection.make_frame(5, collection.SIMILAR_CLASS, collection.SALIENT_DISTRACTOR, FrameLabel(True))
    motion = torch.zeros(100)
    motion[collection.RIGHT_PATCHES] = 0.6
    feature_map = replace(frame.feature_map, objectness=1 + 20 * motion.view(1, 10, 10))
    frames.append(replace(frame, feature_map=feature_map, motion=motion))
    weights = compute_pseudo_labels(frames, collection.whitener).weights
    assert weights[5][collection.LEFT_PATCHES].min() > 0.5 and weights[5][collection.RIGHT_PATCHES].max() < 0.01
