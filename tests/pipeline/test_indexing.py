import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from coseg_torch import Label
from coseg_torch.demo import GREEN, Shot, render_video
from coseg_torch.features.extractor import FeatureExtractor
from coseg_torch.media import SourceChangedError, find_sources, write_video
from coseg_torch.media.video_decoder import VideoDecoder
from coseg_torch.models.registry import locate_weights
from coseg_torch.pipeline import context as context_module
from coseg_torch.pipeline import feature_cache, fingerprints
from coseg_torch.pipeline.context import RunContext
from coseg_torch.pipeline.estimate import estimate_cost
from coseg_torch.pipeline.forward_decoding import close_idle_decoders
from coseg_torch.pipeline.indexing import index_videos
from coseg_torch.pipeline.video import create_video_inputs
from coseg_torch.settings import Resources, Settings


@pytest.fixture
def build_index(tmp_path):
    """Return a function that indexes inputs as a new run does, and returns (context, video, index) for each."""

    def index_inputs(inputs, preset="paper", labels=(), every=1, whole_patches=40, **resources):
        settings = Settings.from_preset(preset, whole_patches=whole_patches)
        context = RunContext.create(settings, Resources(device="cpu", **resources), tmp_path / "out")
        videos = create_video_inputs(context, find_sources(inputs)[0], labels, every)
        results = index_videos(context, lambda _: None, videos)
        return [(context, video, index) for video, (index, _) in zip(videos, results, strict=True)]

    yield index_inputs
    close_idle_decoders()


@pytest.fixture
def encoded_frames(monkeypatch):
    frames, encode = [], FeatureExtractor.encode_frames
    monkeypatch.setattr(
        FeatureExtractor, "encode_frames", lambda self, images, *a: frames.extend(images) or encode(self, images, *a)
    )
    return frames


def read_contents(context, video, index):
    """Return the index's table, and the features of its samples and of one other frame."""
    frame_indices = sorted({1, *index.frame_indices[index.sampled_positions].tolist()})
    feature_maps = video.get_feature_maps(context, index, frame_indices)
    tensors = [*vars(index.to_tensors()).values(), *(t for one in feature_maps for t in vars(one).values())]
    return [tensor.numpy().tobytes() for tensor in tensors]


@pytest.mark.parametrize("preset", ["paper", "fast"])
def test_cold_warm_full_and_damaged_caches_give_equal_features(preset, build_index, demo_directory, require_weights):
    require_weights(*["dinov2"] * (preset != "paper"))
    path, rng = demo_directory / "videos/reef.mp4", np.random.default_rng(0)
    expected = read_contents(*build_index(path, preset, cache_size=0)[0])
    (together, *_) = build_index([path, demo_directory / "videos/kelp.mp4"], preset)
    assert read_contents(*together) == read_contents(*build_index(path, preset)[0]) == expected
    file = together[0].cache.get_path(together[1].get_file_key(together[0]))
    original = file.read_bytes()
    flipped = np.frombuffer(original, np.uint8) ^ (rng.random(len(original)) < 1e-3)
    for content in (b"", original[: len(original) // 2], flipped.tobytes(), original[7:]):
        file.write_bytes(content)
        assert read_contents(*build_index(path, preset)[0]) == expected


def test_index_is_keyed_by_content_version_and_settings(
    build_index, demo_directory, tmp_path, encoded_frames, monkeypatch
):
    path = demo_directory / "videos/reef.mp4"
    build_index(path)
    sample_count = len(encoded_frames)
    monkeypatch.setattr(feature_cache, "_hash_source_code", lambda: "another release")
    build_index(shutil.copy(path, tmp_path / "copy.mp4"), every=5)
    assert len(encoded_frames) == sample_count > 0 and len(list((tmp_path / "out/coseg-cache").iterdir())) == 1
    (tmp_path / "copy.mp4").write_bytes(path.read_bytes() + bytes(8))
    build_index(tmp_path / "copy.mp4")
    build_index(path, whole_patches=50)
    monkeypatch.setattr(context_module, "INDEX_VERSION", 0)
    build_index(path)
    assert len(encoded_frames) == 4 * sample_count


def test_index_is_keyed_by_the_content_of_the_weights(require_weights, tmp_path):
    def get_identity(weights):
        return RunContext.create(Settings(), Resources(device="cpu", weights=weights), tmp_path).index_identity

    require_weights("dinov2")
    shutil.copytree(locate_weights("dinov2", None), tmp_path / "dinov2")
    assert get_identity(tmp_path) == get_identity(None)
    with (tmp_path / "dinov2/model.safetensors").open("r+b") as file:
        file.seek(1 << 20)
        file.write(b"changed")
    assert get_identity(tmp_path) != get_identity(None)


def test_unchanged_large_file_is_hashed_once(build_index, demo_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(fingerprints, "_MIN_REMEMBERED_BYTES", 0)
    monkeypatch.setattr(fingerprints, "_MIN_FILE_AGE_SECONDS", -1)
    path = shutil.copy(demo_directory / "videos/reef.mp4", tmp_path / "video.mp4")
    ((_, first, _),) = build_index(path)
    with monkeypatch.context() as patch:
        patch.setattr(type(first.source), "get_fingerprint", None)
        ((_, second, _),) = build_index(path)
    assert (second.fingerprint, second.analyzed_count) == (first.fingerprint, 18)
    shutil.copy(demo_directory / "videos/kelp.mp4", path)
    assert build_index(path)[0][1].fingerprint != first.fingerprint


def test_frame_values_are_stored_with_the_video(build_index, demo_directory):
    context, video, _ = build_index(demo_directory / "videos/reef.mp4")[0]
    video.save_frame_value(context, np.int64(3), torch.arange(4), "regions", 1)
    context, video, _ = build_index(demo_directory / "videos/reef.mp4")[0]
    assert video.load_frame_value(context, 3, torch.Tensor, "regions", 1).tolist() == [0, 1, 2, 3]
    assert video.load_frame_value(context, 3, torch.Tensor, "regions", 2) is None
    assert len(context.cache.list_files()) == 1


def test_every_selects_rows_of_the_same_index(build_index, demo_directory):
    path = demo_directory / "videos/reef.mp4"
    labels = [Label("reef", range(1, 17), False), Label("reef", range(3, 4), False), Label("reef", range(6, 8))]
    context, video, index = build_index(path, labels=labels, every=5, cache_size=0)[0]
    assert index.frame_indices.tolist() == index.full_positions.tolist() == [0, 3, 5, 6, 7, 10, 15]
    assert video.analyzed_count == 7 and set(index.shot_ids[index.sampled_positions]) == set(index.shot_ids)
    assert read_contents(context, video, index.full) == read_contents(*build_index(path)[0])


def test_each_shot_has_its_own_content_box(build_index, fish_video):
    frames = fish_video.pixels.copy()
    frames[6:, :, :48] = frames[6:, :, -48:] = 0
    context, video, index = build_index({"video": frames})[0]
    boxes = [frame.content_box for frame in video.iter_frames(context, index, [5, 6])]
    assert index.get_cuts() == [6] and boxes == [video.get_content_box(index, position) for position in (5, 6)]
    assert boxes[0] == (0, 0, 256, 144) and np.abs(np.subtract(boxes[1], (48, 0, 160, 144))).max() <= 4


def test_full_cache_decodes_an_unseekable_video_in_one_pass(build_index, make_video, monkeypatch):
    path = make_video("video.avi", frame_count=40, codec="mpeg4")
    context, video, index = build_index(path, cache_size=0)[0]
    passes, iter_frames = [], VideoDecoder.iter_frames
    monkeypatch.setattr(VideoDecoder, "iter_frames", lambda self: passes.append(1) or iter_frames(self))
    tokens = [video.get_feature_maps(context, index, [frame_index])[0].tokens for frame_index in range(0, 40, 5)]
    assert not video.source.is_seekable and len(passes) == 1
    assert torch.equal(tokens[3], video.get_feature_maps(context, index, [15])[0].tokens)


def test_changed_file_leaves_nothing_in_the_cache(fish_video, tmp_path):
    write_video(tmp_path / "video.mp4", fish_video.pixels, 24)
    context = RunContext.create(Settings.from_preset("paper"), Resources(device="cpu"), tmp_path / "out")
    videos = create_video_inputs(context, find_sources(tmp_path / "video.mp4")[0], (), 1)
    write_video(tmp_path / "video.mp4", fish_video.pixels[:5, ::-1].copy(), 24)
    with pytest.raises(SourceChangedError, match=r"video\.mp4"):
        index_videos(context, lambda _: None, videos)
    assert not context.cache.list_files()


def test_long_video_is_not_refused_for_masks_that_may_never_be_written(tmp_path, monkeypatch):
    source = SimpleNamespace(size=(1280, 720), fps=25, is_photo_collection=False)
    video = SimpleNamespace(source=source, analyzed_count=100_000, source_frame_count=100_000)
    usage = shutil.disk_usage(tmp_path)._replace(free=400_000_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    context = RunContext.create(Settings(), Resources(device="cpu"), tmp_path)
    assert "MB to " in estimate_cost(context, [video], tmp_path)


def test_quarter_second_appearance_is_found_with_any_every(run_discover, fish_video, require_weights, tmp_path):
    require_weights("dinov2")
    frames = render_video([Shot(water=GREEN, pan=-1)], 48, seed=7).pixels
    for frame, source in zip(frames[14:20], range(6), strict=True):
        mask = fish_video.get_masks("fish")[source]
        frame[mask] = fish_video.pixels[source][mask]
    write_video(tmp_path / "brief.mp4", frames, 24)
    inputs, labels = {"fish": fish_video.pixels[:4], "brief": tmp_path / "brief.mp4"}, {"fish": {1: True}}
    options = {"preset": "fast", "naming": False, "mask_interval": 0, "cache_dir": tmp_path / "cache"}
    for every in (1, 4):
        result = run_discover(inputs, labels, every=every, **options)
        found = [record.frame for record in result["brief"] if record.present]
        assert found == [frame_index for frame_index in range(14, 20) if frame_index % every == 0]


def test_other_frames_do_not_grow_the_index_beyond_200_mb_an_hour(
    build_index, demo_directory, require_weights, encoded_frames
):
    require_weights("dinov2")
    context, video, index = build_index(demo_directory / "videos/kelp.mp4", "fast", whole_patches=60)[0]
    first, second = (video.get_feature_maps(context, index, range(18)) for _ in range(2))
    assert context.cache.get_total_bytes() / index.get_duration() * 3600 < 200e6
    assert len(encoded_frames) == 18 and all(
        torch.equal(a.tokens, b.tokens) for a, b in zip(first, second, strict=True)
    )
