"""Searches and runs by name. A fake semantic encoder recognizes the demo's fish by its color."""

import csv

import numpy as np
import pytest
import torch.nn.functional as F

import coseg_torch
from coseg_torch.classification.checkpoint import load_checkpoint
from coseg_torch.classification.vocabulary import load_vocabulary
from coseg_torch.media import find_sources
from coseg_torch.pipeline.search import Searcher
from coseg_torch.results.files import read_mask

OPTIONS = {"preset": "paper", "naming": True, "context": False, "flow": "dis", "superpixel_count": 300, "device": "cpu"}


class FakeSemanticEncoder:
    image_size, frame_count = 224, 0

    def __call__(self, images):
        self.frame_count += len(images)
        vocabulary = load_vocabulary(images.device)
        fish, water = F.normalize(vocabulary.text_tokens[[*map(vocabulary.find_noun, ["goldfish", "water"])]].float())
        red, green, blue = images.float().unbind(3)
        is_orange = F.avg_pool2d(((red > green + 50) & (red > blue + 90)).float(), 16)[..., None]
        return water + 5 * is_orange * fish


@pytest.fixture
def encoder(monkeypatch):
    fake = FakeSemanticEncoder()
    monkeypatch.setattr("coseg_torch.pipeline.region_index.load_semantic_encoder", lambda *_: fake)
    monkeypatch.setattr("coseg_torch.pipeline.region_index.load_text_encoder", None)
    for module in ("context", "search"):
        monkeypatch.setattr(f"coseg_torch.pipeline.{module}.locate_weights", lambda *_: None)
    return fake


def read_truth(demo_directory, video, frame):
    return read_mask(demo_directory / "truth" / video / f"{frame:05}.png")


def test_search_lists_matches_and_a_second_search_encodes_nothing(encoder, demo_directory, tmp_path):
    find = {"=<b>fish": "goldfish", "giraffe": "giraffe"}
    result = coseg_torch.search(demo_directory / "videos", find, out=tmp_path, progress=False, **OPTIONS)
    hits, frame_count = result.hits["=<b>fish"], encoder.frame_count
    assert {hit.video for hit in hits} == {"reef", "lagoon", "kelp"} and not result.hits["giraffe"]
    assert [hit.score for hit in hits] == sorted((hit.score for hit in hits), reverse=True)
    for hit in hits:
        x, y, width, height = hit.box
        assert read_truth(demo_directory, hit.video, hit.frame)[y : y + height, x : x + width].mean() > 0.2
    rows = list(csv.DictReader((tmp_path / "search.csv").read_text().splitlines()))
    assert [(row["query"], row["video"], int(row["frame"])) for row in rows] == [
        ("'=<b>fish", h.video, h.frame) for h in hits
    ]
    page = (tmp_path / "search.html").read_text()
    assert "<b>" not in page and page.count("<img") == len(hits) and "Nothing matches" in page
    again = coseg_torch.search(demo_directory / "videos", "fish", out=tmp_path, top=2, progress=False, **OPTIONS)
    assert len(again.hits["fish"]) == 2 and encoder.frame_count == frame_count


def test_search_does_not_overwrite_a_users_file(demo_directory, tmp_path):
    (tmp_path / "search.csv").write_text("mine")
    with pytest.raises(coseg_torch.InputError, match="did not write"):
        coseg_torch.search(demo_directory / "videos", "fish", out=tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_searcher_yields_after_each_video(encoder, demo_directory, tmp_path):
    sources, _ = find_sources([demo_directory / f"videos/{name}.mp4" for name in ("open-water", "reef")])
    searcher = Searcher(sources, tmp_path, **OPTIONS)
    first, last = searcher.search_text("goldfish", 5)
    assert (first.hits, first.done, last.total, last.hits[0].video) == ([], 1, 2, "reef")
    *_, last = searcher.search_mask(sources[1], 6, read_truth(demo_directory, "reef", 6), 1)
    assert read_truth(demo_directory, last.hits[0].video, last.hits[0].frame).any()


def test_name_trains_a_model_that_applies_and_an_unmatched_name_finds_nothing(encoder, demo_directory, tmp_path):
    videos, options = demo_directory / "videos", OPTIONS | {"every": 6, "progress": False}
    inputs = [videos / "reef.mp4", videos / "open-water.mp4"]
    result = coseg_torch.discover(inputs, find=["giraffe", "goldfish"], out=tmp_path, **options)
    assert result.categories == ["giraffe", "goldfish"] and 'Nothing matches "giraffe"' in result.info.summary
    assert load_checkpoint(result.model_path).model.categories[0].name.text == "goldfish"
    applied = coseg_torch.apply(result, videos / "lagoon.mp4", **options)
    records = [*result, *applied]
    assert {one.category for record in records for one in record.objects} == {"goldfish"}
    assert np.array_equal(
        [r.present for r in records], [read_truth(demo_directory, r.video, r.frame).any() for r in records]
    )
    labeled = coseg_torch.discover(inputs, present=["c1=reef:6"], out=tmp_path, **options)
    assert "c1 looks like: goldfish" in labeled.info.summary


def test_siglip_tells_similar_classes_apart(shared_directory, require_weights):
    require_weights("dinov2", "siglip2")
    directory = shared_directory / "data/categories/animals/photos"
    photos = [directory / f"{index:05}.jpg" for index in (8, 19, 38)]
    hits = coseg_torch.search(photos, ["cow", "cat", "dog", "bus"], photos=True, progress=False).hits
    assert [[hit.frame for hit in query_hits] for query_hits in hits.values()] == [[0], [1], [2], []]
