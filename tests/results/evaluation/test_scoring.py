import math

import cv2
import numpy as np
import pytest
from PIL import Image

from coseg_torch.errors import InputError
from coseg_torch.results import boundary_f, evaluate, jaccard


def compute_reference_f(mask, truth):
    """A direct per-pixel implementation of the DAVIS definition."""

    def list_boundary_pixels(m):
        height, width = m.shape
        steps = ((0, 1), (1, 0), (1, 1))
        return [
            (y, x)
            for y, x in np.ndindex(height, width)
            if any(y + dy < height and x + dx < width and m[y, x] != m[y + dy, x + dx] for dy, dx in steps)
        ]

    squared = ((np.array(list_boundary_pixels(mask))[:, None] - np.array(list_boundary_pixels(truth))) ** 2).sum(-1)
    near = squared <= math.ceil(0.008 * math.hypot(*mask.shape)) ** 2
    precision, recall = near.any(1).mean(), near.any(0).mean()
    return 2 * precision * recall / (precision + recall)


@pytest.mark.parametrize("shape", [(20, 30), (30, 140), (260, 25), (12, 600)])
def test_boundary_f_matches_reference(shape):
    rng = np.random.default_rng(shape[0])
    mask, truth = (cv2.GaussianBlur(rng.normal(size=shape), (0, 0), 3) > 0 for _ in range(2))
    assert 0 < boundary_f(mask, truth) == pytest.approx(compute_reference_f(mask, truth))


def test_metrics_of_empty_masks():
    empty, some = np.zeros((9, 9), bool), np.eye(9, dtype=bool)
    for metric in (jaccard, boundary_f):
        assert [metric(empty, empty), metric(empty, some), metric(some, empty), metric(some, some)] == [1, 0, 0, 1]


def save_truth(directory, masks, convert=lambda mask: mask.astype(np.uint8) * 255):
    directory.mkdir(parents=True, exist_ok=True)
    for index, mask in enumerate(masks):
        Image.fromarray(convert(mask)).save(directory / f"{index:05}.png")


def test_evaluate_counts_errors_and_averages_over_videos(tmp_path, builder):
    result = builder.write_clips(tmp_path / "out", {"a": "1010001", "b": "1", "never": "0", "unscored": "1"})
    save_truth(tmp_path / "truth/a", builder.make_clip("110000")[1])
    save_truth(tmp_path / "truth/b", builder.make_clip("1")[1])
    save_truth(tmp_path / "truth/never", builder.make_clip("0")[1])
    scores = evaluate(result, tmp_path / "truth")
    a, overall = scores.videos["a"], scores.overall
    assert list(scores.videos) == ["a", "b", "never"]
    assert (a.frames, a.missed, a.false, a.j, a.f) == (6, 1, 1, 0.5, 0.5)
    assert (a.pixel_error, a.accuracy) == pytest.approx((256 / 6, 1 - 256 / 6 / (48 * 32)))
    assert (scores.videos["never"].j, scores.videos["b"].absence_recall) == (None, None)
    assert (overall.frames, overall.j, overall.wrong_verdicts) == (8, 0.75, 0.25)
    assert (overall.absence_precision, overall.absence_recall) == (0.8, 0.8)


@pytest.mark.parametrize(
    "convert",
    [
        lambda m: m,
        lambda m: m.astype(np.uint16) * 256,
        lambda m: np.dstack([m * 0, m, m * 0]).astype(np.uint8),
        lambda m: np.dstack([m, m, m, m | True]).astype(np.uint8) * 255,
        lambda m: np.dstack([m | True, m]).astype(np.uint8) * 255,
    ],
)
def test_truth_in_any_png_mode(tmp_path, builder, convert):
    save_truth(tmp_path / "truth/a", builder.make_clip("1")[1], convert)
    assert evaluate(builder.write_clips(tmp_path / "out", {"a": "1"}), tmp_path / "truth").overall.j == 1


def test_invalid_truth_raises(tmp_path, builder):
    result = builder.write_clips(tmp_path / "out", {"a": "1"})
    with pytest.raises(InputError, match=r"no truth.*a/00000\.png"):
        evaluate(result, tmp_path)
    save_truth(tmp_path / "a", builder.make_clip("1", size=(20, 10))[1])
    with pytest.raises(InputError, match="is 20×10, but the frame is 48×32"):
        evaluate(result, tmp_path)
    (tmp_path / "a/00000.png").write_text("not an image")
    with pytest.raises(InputError, match="cannot read"):
        evaluate(result, tmp_path)


def test_categories_and_tracks_are_scored_separately(tmp_path, builder):
    result = builder.write_shapes(tmp_path / "out", ["cat", "bird"], instances=True)
    for index in range(4):
        values = builder.make_values(index)
        cats = np.where(values == 1, 9 if index else 4, 0)  # by this truth, the track is of another cat at first
        for category, true in (("cat", cats), ("bird", (values == 2) & (np.arange(48) < 38))):
            (tmp_path / category / "a").mkdir(parents=True, exist_ok=True)
            Image.fromarray(true.astype(np.uint8)).save(tmp_path / category / f"a/{index:05}.png")
    scores = evaluate(result, tmp_path)
    assert {name: score.j for name, score in scores.categories.items()} == {"cat": 1, "bird": 0.5}
    assert scores.overall.j == pytest.approx((2 * 272 / 352 + 1) / 3)
    assert scores.track_j == pytest.approx((2 / 3 + 0 + 0.5) / 3)


def test_track_matching_maximizes_the_total_overlap():
    """The best single pair, instance 1 with track 1 at J = 7/13, would leave instance 2 unmatched."""
    from coseg_torch.results.evaluation.scoring import _TrackOverlaps

    overlaps = _TrackOverlaps()
    overlaps.add_frame(np.repeat([[1, 1, 2]], [3, 7, 3], 1), np.repeat([[2, 1, 1]], [3, 7, 3], 1))
    assert overlaps.match_tracks() == pytest.approx([3 / 10, 3 / 10])
