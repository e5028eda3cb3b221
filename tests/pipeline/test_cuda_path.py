"""The `default` preset with the components that CUDA selects: RAFT and tensor superpixels."""

import numpy as np
import pytest
import torch

import coseg_torch
from coseg_torch.demo import DEEP, Shot, render_video
from coseg_torch.models.flow import RaftFlowEstimator
from coseg_torch.models.registry import PRETRAINED_WEIGHTS, locate_weights
from coseg_torch.results import jaccard

LABELS = {"fish": {2: True}, "water": {1: False}}


@pytest.fixture(scope="module")
def run_on_device(shared_directory, require_weights, fish_video, tmp_path_factory):
    """Return a function that segments a fish video and an empty video on the given device."""
    names = [name for name in PRETRAINED_WEIGHTS if name in ("dinov2", "sam2", "siglip2")]
    require_weights(*names)
    weights = tmp_path_factory.mktemp("weights")
    for name in names:
        (weights / name).symlink_to(locate_weights(name, None))
    (weights / "raft").mkdir()
    (weights / "raft/model.safetensors").symlink_to(shared_directory / "weights/raft_small.safetensors")
    videos = {"fish": fish_video.pixels[:6], "water": render_video([Shot(water=DEEP)], 3, seed=2).pixels}
    options = {"flow": "raft", "superpixels": "tensor", "superpixel_count": 600, "weights": weights, "progress": False}
    return lambda device: coseg_torch.discover(videos, LABELS, device=device, **options)


def test_raft_and_tensor_superpixels_segment_the_object(run_on_device, fish_video, device, monkeypatch):
    calls, estimate_flow = [], RaftFlowEstimator.__call__
    monkeypatch.setattr(RaftFlowEstimator, "__call__", lambda *a, **k: calls.append(1) or estimate_flow(*a, **k))
    result = run_on_device(device)
    pairs = zip(result["fish"], fish_video.get_masks("fish")[:6], strict=True)
    assert calls and np.mean([jaccard(record.mask, mask) for record, mask in pairs]) > 0.8
    assert result["water"].present_frames == 0


@pytest.mark.skipif(not torch.cuda.is_available(), reason="compares a CUDA GPU with the CPU")
def test_cuda_agrees_with_the_cpu(run_on_device):
    pairs = list(zip(run_on_device("cuda"), run_on_device("cpu"), strict=True))
    assert all(on_gpu.present == on_cpu.present for on_gpu, on_cpu in pairs)
    assert np.mean([jaccard(on_gpu.mask, on_cpu.mask) for on_gpu, on_cpu in pairs if on_cpu.present]) > 0.95


@pytest.mark.skipif(not torch.cuda.is_available(), reason="compares a CUDA GPU with the CPU")
def test_cuda_agrees_with_the_cpu_without_weights(run_discover):
    pairs = zip(*(run_discover(device=device, superpixels="tensor") for device in ("cuda", "cpu")), strict=True)
    assert np.mean([jaccard(on_gpu.mask, on_cpu.mask) for on_gpu, on_cpu in pairs]) > 0.98
