import shutil

import pytest
import torch

from coseg_torch import InputError, Result
from coseg_torch.pipeline import feature_cache, indexing
from coseg_torch.pipeline.feature_cache import FeatureCache
from coseg_torch.results import VideoWriter

CPU = torch.device("cpu")


def make_noise(byte_count):
    return torch.randint(256, (byte_count,), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


def test_saved_value_equals_loaded_value(tmp_path):
    cache = FeatureCache(tmp_path, 10**6)
    saved = cache.save("key", torch.tensor([1 / 3]), "file")
    assert torch.equal(saved, cache.load("key", torch.Tensor, CPU, "file"))
    assert cache.load("key", torch.Tensor, CPU) is None


def test_gpu_out_of_memory_does_not_delete_the_entry(tmp_path, monkeypatch):
    def raise_out_of_memory(*_):
        raise torch.OutOfMemoryError

    cache = FeatureCache(tmp_path, 10**6)
    cache.save("key", torch.arange(5))
    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
        patch.setattr(feature_cache, "upload_array", raise_out_of_memory)
        cache.load("key", torch.Tensor, CPU)
    assert cache.load("key", torch.Tensor, CPU).tolist() == [0, 1, 2, 3, 4]


def test_only_files_that_the_run_has_not_used_are_evicted(tmp_path):
    (tmp_path / "mine.txt").write_text("kept")
    for key in "abc":
        FeatureCache(tmp_path, 35_000).save(key, make_noise(10_000))
    cache = FeatureCache(tmp_path, 35_000)
    assert cache.has_entry("a")
    for key in "def":
        cache.save(key, make_noise(10_000))
    assert [key for key in "abcdef" if cache.has_entry(key)] == ["a", "d", "e"]
    assert cache.get_total_bytes() <= 35_000 and (tmp_path / "mine.txt").read_text() == "kept"


@pytest.mark.parametrize("same_code", [True, False])
def test_interrupted_run_keeps_the_previous_result_and_resumes(
    same_code, run_discover, baseline, serialize_result, demo_directory, tmp_path, monkeypatch
):
    previous = serialize_result(run_discover(demo_directory / "videos/kelp.mp4", {"kelp": {12: True}}, out=tmp_path))
    finished, finish_video = [], VideoWriter.finish_video

    def finish_or_interrupt(writer, *arguments):
        finished.append(writer)
        if len(finished) == 3:
            raise KeyboardInterrupt
        finish_video(writer, *arguments)

    monkeypatch.setattr(VideoWriter, "finish_video", finish_or_interrupt)
    with pytest.raises(KeyboardInterrupt):
        run_discover(out=tmp_path)
    assert serialize_result(Result.load(tmp_path)) == previous
    if not same_code:
        monkeypatch.setattr(feature_cache, "_hash_source_code", lambda: "other")
    monkeypatch.setattr(indexing, "scan_frames", None)  # the index survives in both cases
    assert serialize_result(run_discover(out=tmp_path)) == serialize_result(baseline)
    assert len(finished) == 3 + (2 if same_code else 4)


def test_estimate_precedes_work_and_full_disk_error_suggests_every(run_discover, tmp_path, monkeypatch):
    def raise_message(stage, done, total):
        raise RuntimeError(stage)

    usage = shutil.disk_usage(tmp_path)._replace(free=1_000_000)
    with monkeypatch.context() as patch, pytest.raises(InputError, match=r"72 frames need.*--every N"):
        patch.setattr(shutil, "disk_usage", lambda _: usage)
        run_discover(out=tmp_path / "out")
    with pytest.raises(RuntimeError, match=r"^72 frames in 4 videos.*of disk"):
        run_discover(out=tmp_path / "out", progress=raise_message)
    assert not (tmp_path / "out").exists()
