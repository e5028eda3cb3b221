"""Whole runs on a fake accelerator, which computes on the CPU but is as strict about devices as CUDA."""

import pytest
import torch

import coseg_torch
from benchmarks.accelerator import FAKE_DEVICE, FakeAccelerator
from coseg_torch import Label
from coseg_torch.media import find_sources
from coseg_torch.pipeline import context
from coseg_torch.pipeline.preview import MaskPreviewer
from tests.fakes import NETWORKS


@pytest.fixture
def accelerator(monkeypatch):
    monkeypatch.setattr(context, "select_device", lambda _: FAKE_DEVICE)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)  # a TorchFunctionMode is thread-local
    with FakeAccelerator() as mode:
        yield mode


def test_fake_accelerator_rejects_mixed_devices(accelerator):
    for invalid_operation in (lambda tensor: tensor + torch.ones(2), lambda tensor: tensor[:1].numpy()):
        with pytest.raises(AssertionError):
            invalid_operation(torch.ones(2, device=FAKE_DEVICE))


SMALL_OPTIONS = {
    "superpixels": "tensor",
    "superpixel_count": 200,
    "whole_patches": 60,
    "closeup_patches": 40,
    "flow": "dis",
}


@pytest.mark.parametrize("preset", ["paper", "default"])
def test_video_runs_keep_tensors_on_the_device(preset, accelerator, require_weights, fish_video):
    require_weights(*NETWORKS * (preset != "paper"))
    labels = [
        Label("a", 0, box=(90, 35, 125, 70)),
        Label("a", 1, mask=fish_video.get_masks("fish")[1]),
        Label("a", 1, False, click=(5, 5)),
        Label("a", 2, category="sea", click=(20, 20)),
        Label("a", 2, False, category="sea", click=(145, 70)),
    ]
    videos = {"a": fish_video.pixels[:6]}
    result = coseg_torch.discover(videos, labels, preset=preset, instances=True, **SMALL_OPTIONS)
    assert result[2].present and accelerator.operation_count > 3000
    if preset == "default":
        assert coseg_torch.apply(result, videos, **SMALL_OPTIONS)[2].present
        assert coseg_torch.discover(videos, **SMALL_OPTIONS)[2].present
        assert coseg_torch.discover(videos, {"a": {1: True}}, **SMALL_OPTIONS)[2].present


@pytest.mark.parametrize("preset", ["paper", "fast"])
def test_photo_runs_keep_tensors_on_the_device(preset, accelerator, photo_collection, require_weights):
    require_weights(*NETWORKS * (preset != "paper"))
    directory, truths = photo_collection
    result = coseg_torch.cosegment_photos(
        directory,
        (directory / "0.png", truths[0]),
        preset=preset,
        superpixels="tensor",
        naming=False,
        superpixel_count=200,
        closeup_patches=100,
    )
    assert result[1].present and accelerator.operation_count > 1000


def test_preview_keeps_tensors_on_the_device(accelerator, require_weights, fish_video, tmp_path):
    require_weights("dinov2", "sam2")
    previewer, source = MaskPreviewer(tmp_path, **SMALL_OPTIONS), find_sources({"a": fish_video.pixels[:3]})[0][0]
    labels = [Label("a", 0, click=(150, 66)), Label("a", 0, False, click=(175, 66))]
    mask = previewer.predict_mask(source, 0, labels)
    masks = dict(previewer.propagate_labels(source, 0, mask, [], range(3), lambda _: mask))
    assert mask[66, 150] and not mask[66, 175] and masks[2].any() and accelerator.operation_count > 1000
