from types import SimpleNamespace

import numpy as np
import pytest
import torch

from coseg_torch import Label
from coseg_torch.classification.category_model import CategoryModel
from coseg_torch.classification.training import PatchTargets, UnlabeledFrames, sample_descriptors, train_category
from coseg_torch.classification.whitening import FeatureWhitener
from coseg_torch.demo import DEEP, Actor, Shot, make_linear_trajectory, render_video
from coseg_torch.features.extractor import FeatureExtractor
from coseg_torch.features.patch_features import PatchFeatureMap, quantize_features
from coseg_torch.media import write_video
from coseg_torch.pipeline import retrieval
from coseg_torch.pipeline.retrieval import find_nearest_frames, retrieve_presence
from coseg_torch.pipeline.video_index import VideoIndex
from coseg_torch.settings import LoopSettings, Settings


def test_nearest_frame_is_in_the_same_shot():
    shot_ids = np.array([0, 0, 0, 0, 0, 1, 1, 1, 1])
    assert find_nearest_frames(shot_ids, np.array([0, 3, 8]), np.arange(9)).tolist() == [0, 0, 1, 1, 1, 2, 2, 2, 2]


def test_only_close_present_labels_of_one_shot_bracket_frames():
    labels, shot_ids = np.array([1, -1, 1, -1, 0, -1, 1, -1, 1, -1, -1, -1, 1]), np.arange(13) // 8
    assert np.flatnonzero(retrieval.find_bracketed_frames(labels, shot_ids, 3)).tolist() == [0, 1]


class SyntheticVideo:
    """Frames of 6×6 patches with a background direction, and an object direction where `is_present` holds."""

    def __init__(self, is_present, labels=()):
        self.is_present, self.labels, self.loaded = is_present, labels, set()

    def get_source_id(self, frame_index):
        return 0

    def get_feature_maps(self, context, index, frame_indices):
        self.loaded |= set(frame_indices)
        return [self.make_feature_map(self.is_present[frame_index], frame_index) for frame_index in frame_indices]

    @staticmethod
    def make_feature_map(is_present, seed):
        descriptors = 0.02 * torch.randn(36, 64, generator=torch.Generator().manual_seed(seed))
        descriptors[
            torch.arange(36), torch.where((torch.arange(36) < 6) & bool(is_present), 0, 1 + torch.arange(36) % 5)
        ] = 1
        return PatchFeatureMap(quantize_features(descriptors).view(1, 6, 6, 64), torch.ones(1, 6, 6), torch.ones(1, 4))


@pytest.fixture(scope="module")
def retrieve():
    frames = [SyntheticVideo.make_feature_map(seed % 4 == 0, seed) for seed in range(8)]
    samples, foreground = [UnlabeledFrames(frame, 0) for frame in frames], (torch.arange(36) < 6).float()
    targets, whitener = (
        [PatchTargets(frames[0], 0, foreground, 1 - foreground, True)],
        FeatureWhitener.fit(sample_descriptors(samples)),
    )
    model = CategoryModel((train_category(targets, samples, whitener, False, LoopSettings(), 0),))

    def retrieve_video(video, sampled_positions, stride=1, camera_speed=0.0):
        rows = np.arange(len(video.is_present))
        empty = np.zeros((1, 4), int)
        index = VideoIndex(
            rows,
            rows / 24,
            0 * rows,
            camera_speed * rows,
            empty[:, :2],
            empty,
            sampled_positions,
            0.0 * sampled_positions,
        )
        context = SimpleNamespace(settings=Settings())
        return retrieve_presence(context, video, index.select_rows(rows % stride == 0), model, ["object"], False)

    return retrieve_video


@pytest.mark.parametrize("seed", range(4))
def test_bisection_finds_every_boundary_from_few_frames(retrieve, seed, monkeypatch):
    monkeypatch.setattr(retrieval, "_SEGMENT_SAMPLE_COUNT", 7)
    rng, samples = np.random.default_rng(seed), np.arange(8, 480, 16)
    boundaries = np.arange(20, 460, 60) + rng.integers(30, size=8)
    is_present = np.searchsorted(boundaries, np.arange(480)) % 2 == 1
    video = SyntheticVideo(is_present)
    presence = retrieve(video, samples)
    assert ((presence.probability[0] > 0.5) == is_present).all()
    assert set(np.flatnonzero(presence.examined)) == video.loaded and len(video.loaded) <= len(samples) + 34
    assert (retrieve(video, samples, stride=10).probability == presence.probability[:, ::10]).all()


@pytest.mark.parametrize(
    ("first_sample", "camera_speed", "is_scored"), [(3, 0.01, False), (3, 0.1, True), (9, 0.0, True)]
)
def test_first_frame_of_a_shot_is_scored_only_if_it_may_differ(retrieve, first_sample, camera_speed, is_scored):
    presence = retrieve(SyntheticVideo(np.ones(12, bool)), np.array([first_sample]), camera_speed=camera_speed)
    assert presence.examined[0] == is_scored and (presence.probability > 0.5).all()


def test_single_present_sample_is_kept_and_labels_are_never_overruled(retrieve):
    is_present = np.isin(np.arange(200), range(101, 107))
    labels = [Label("video", range(40, 43)), Label("video", 106, False), Label("video", 9, False, click=(1, 1))]
    (probability,) = retrieve(SyntheticVideo(is_present, labels), np.arange(8, 200, 16)).probability
    assert np.flatnonzero(probability > 0.5).tolist() == [40, 41, 42, 101, 102, 103, 104, 105]
    assert np.flatnonzero(np.isin(probability, [0, 1])).tolist() == [40, 41, 42, 106]


def test_brief_shot_is_found_and_other_frames_are_not_segmented(
    run_discover, fish_video, require_weights, tmp_path, monkeypatch
):
    require_weights("dinov2")
    shots = [
        Shot(water=None, end=0.45),
        Shot([Actor("fish", make_linear_trajectory(0.4, 0.5, 0.45, 0.5))], end=0.5),
        Shot(water=DEEP),
    ]
    edited = render_video(shots, 60, seed=5)
    write_video(tmp_path / "edited.mp4", edited.pixels, 24)
    sizes, extract = [], FeatureExtractor.__call__
    monkeypatch.setattr(
        FeatureExtractor, "__call__", lambda self, f, *a, **k: sizes.append(len(f)) or extract(self, f, *a, **k)
    )
    result = run_discover(
        {"fish": fish_video.pixels[:4], "edited": tmp_path / "edited.mp4"}, {"fish": {1: True}}, preset="fast"
    )
    assert [record.present for record in result["edited"]] == edited.get_masks("fish").any((1, 2)).tolist()
    assert sum(sizes) < 15
