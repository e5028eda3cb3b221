import json
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import coseg_torch
from coseg_torch import InputError
from coseg_torch.classification.checkpoint import load_checkpoint, save_checkpoint
from coseg_torch.results import jaccard
from coseg_torch.settings import Settings


def test_model_finds_its_category_in_new_videos(run_discover, demo_directory, require_weights):
    require_weights("dinov2")
    videos = demo_directory / "videos"
    model = run_discover([videos / "reef.mp4", videos / "lagoon.mp4"], preset="fast", training_masks=2)
    result = coseg_torch.apply(model, [videos / "kelp.mp4", videos / "open-water.mp4"], flow="dis")
    score = coseg_torch.evaluate(result, demo_directory / "truth").overall
    assert score.j > 0.85 and score.missed + score.false <= 1


def _write_newer_version(path, data):
    path.write_bytes(data)
    with safe_open(path, "pt") as file:
        header = json.loads(file.metadata()["coseg"])
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(tensors, path, {"coseg": json.dumps(header | {"version": 99})})


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda path, data: None, "no such model"),
        (lambda path, data: path.write_bytes(data[:1000]), "damaged"),
        (lambda path, data: path.write_bytes(data[:-9] + b"flipped!!"), "checksum"),
        (lambda path, data: torch.save({}, path), "not a coseg model"),
        (lambda path, data: save_file({"weight": torch.ones(1)}, path), "not a coseg model"),
        (_write_newer_version, "newer"),
    ],
)
def test_invalid_model_file_error_names_file_and_cause(write, cause, baseline, demo_directory, tmp_path):
    write(tmp_path / "bad.safetensors", baseline.model_path.read_bytes())
    with pytest.raises(InputError, match=f"bad.safetensors.*{cause}"):
        coseg_torch.apply(tmp_path / "bad.safetensors", demo_directory / "videos", out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_model_rejects_a_preset_with_other_descriptors(baseline, demo_directory):
    with pytest.raises(InputError, match="made with --preset paper"):
        coseg_torch.apply(baseline, demo_directory / "videos", preset="default")


def test_version1_model_finds_its_category(fish_video, demo_directory, tmp_path):
    """Release 0.1.0 saved it under `paper`, from its own demo's fish."""
    path = zipfile.ZipFile(Path(__file__).with_name("model-version1.zip")).extract("model.safetensors", tmp_path)
    inputs = {"fish": fish_video.pixels, "other": demo_directory / "videos/open-water.mp4"}
    result = coseg_torch.apply(path, inputs, flow="dis", superpixel_count=500)
    assert (
        np.mean([jaccard(r.mask, mask) for r, mask in zip(result["fish"], fish_video.get_masks("fish"), strict=True)])
        > 0.8
    )
    assert result["other"].present_frames == 0


def test_cat_model_rejects_other_animals(shared_directory, require_weights):
    require_weights("dinov2")
    videos, options = shared_directory / "data/categories/pets/videos", {"preset": "fast", "flow": "dis", "every": 10}
    options["training_masks"] = 2
    labels = [coseg_torch.Label("kitchen", 7), coseg_torch.Label("budgie", 35, click=(250, 90))]
    model = coseg_torch.discover([videos / "kitchen.mp4", videos / "budgie.mp4"], labels, **options)
    result = coseg_torch.apply(model, [videos / f"{name}.mp4" for name in ("bear", "horse", "elephants")], **options)
    assert model["kitchen"].present_frames == 3 and not any(record.present for record in result)


@pytest.mark.parametrize("kind", ["video", "photos"])
def test_version2_model_round_trips_and_finds_its_category(kind, fish_video, tmp_path):
    """Release 0.2.0 saved both under `paper`: one with auto-context layers, one with a photo exemplar."""
    path = Path(
        zipfile.ZipFile(Path(__file__).with_name("model-version2.zip")).extract(f"{kind}.safetensors", tmp_path)
    )
    checkpoint = load_checkpoint(path)
    save_checkpoint(tmp_path / "copy.safetensors", checkpoint.model, checkpoint.category_names, Settings())
    original, copy = load_file(path), load_file(tmp_path / "copy.safetensors")
    assert all(torch.equal(original[key], copy[key]) for key in original if ".precedents." not in key)
    (category,) = load_checkpoint(tmp_path / "copy.safetensors").model.categories
    assert len(category.label_memory.is_present) == (original["categories.0.precedents.weight"] < 0).sum() > 0
    frames, masks = fish_video.pixels[5:8], fish_video.get_masks("fish")[5:8]
    inputs = list(frames) if kind == "photos" else frames
    result = coseg_torch.apply(path, inputs, photos=kind == "photos", superpixel_count=500, progress=False)
    assert np.mean([jaccard(record.mask, mask) for record, mask in zip(result, masks, strict=True)]) > 0.75
    assert {one.category for record in result for one in record.objects} == {"fish"}
