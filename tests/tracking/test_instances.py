"""Colored shapes on a grid of square superpixels, with exact flow."""

from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from coseg_torch.features.superpixel_statistics import compute_superpixel_statistics
from coseg_torch.features.superpixels import CELL_SIZE
from coseg_torch.tracking import InstancePrompt, InstanceTracker

ROWS, COLUMNS = 20, 48
Y, X = (grid.ravel() for grid in np.indices((ROWS, COLUMNS)))
RED, BLUE, GREEN = (200, 40, 30), (30, 60, 220), (40, 190, 60)


@dataclass
class Shape:
    """A box or a disc. Lengths are in superpixels."""

    x: float
    speed: float = 0
    color: tuple = RED
    y: float = 10
    radius: tuple = (4, 3)
    disc: bool = False
    hidden_frames: range = range(0)

    def get_mask(self, time):
        dx, dy = np.abs(X - self.x - self.speed * time) / self.radius[0], np.abs(Y - self.y) / self.radius[1]
        return ((np.hypot if self.disc else np.maximum)(dx, dy) <= 1) & (time not in self.hidden_frames)


def make_window(shapes, frames, device="cpu", flow=True, cuts=()):
    """Return the first arguments of `InstanceTracker`, and the true IDs [T, S]. Later shapes occlude earlier ones."""
    truth = np.array([np.max([n * shape.get_mask(t) for n, shape in enumerate(shapes, 1)], 0) for t in frames])
    cell = (
        torch.arange(ROWS * COLUMNS).view(ROWS, COLUMNS).repeat_interleave(CELL_SIZE, 0).repeat_interleave(CELL_SIZE, 1)
    )
    colors = torch.tensor([(120, 120, 120), *(shape.color for shape in shapes)], dtype=torch.uint8)[truth]
    superpixels = compute_superpixel_statistics(
        colors[:, cell].to(device), cell.short().repeat(len(truth), 1, 1).to(device)
    )
    speeds = torch.tensor([(0.0, 0), *((shape.speed * CELL_SIZE * flow, 0) for shape in shapes)])
    shot_ids = torch.from_numpy(np.searchsorted(cuts, frames, side="right"))
    clip = SimpleNamespace(superpixels=superpixels, flow=speeds[truth].to(device), shot_ids=shot_ids.to(device))
    patches = torch.ones(1, 8, device=device)  # all shapes have the same descriptor
    descriptors = SimpleNamespace(
        patches=patches, interpolate_patches=lambda values, indices: values.expand(len(indices), -1)
    )
    return (clip, descriptors, list(frames)), truth


def track_shapes(shapes, frames, prompts=(), visible=True, tracker=None, **options):
    arguments, truth = make_window(shapes, frames, **options)
    truth = truth * visible
    mask = torch.from_numpy(truth > 0).to(arguments[0].flow.device)
    predicted = (tracker or InstanceTracker())(*arguments, mask, prompts).cpu().numpy()
    assert ((predicted > 0) == (truth > 0)).all()
    return predicted, truth


def assert_matches(predicted, truth, min_recall=0.97):
    """Assert that each shape has exactly one track, which covers it."""
    track_ids = {shape: np.bincount(predicted[truth == shape]).argmax() for shape in np.unique(truth[truth > 0])}
    assert (
        sorted(track_ids.values()) == np.unique(predicted[predicted > 0]).tolist() == list(range(1, len(track_ids) + 1))
    )
    assert min((predicted[truth == shape] == track_id).mean() for shape, track_id in track_ids.items()) >= min_recall


def make_prompt(position, inside, kind):
    return InstancePrompt(position, torch.from_numpy(inside), kind)


@pytest.mark.parametrize("seed", range(4))
def test_track_ids_persist_through_a_crossing(seed, device):
    rng = np.random.default_rng(seed)
    left, right = Shape(6, rng.uniform(0.9, 1.4), y=rng.integers(8, 13)), Shape(41, -rng.uniform(0.9, 1.4), BLUE)
    assert_matches(*track_shapes([left, right], range(26), device=device))


def test_identical_objects_are_distinguished_by_motion():
    assert_matches(*track_shapes([Shape(6, 1, y=8), Shape(41, -1, y=12)], range(32)), min_recall=0.9)


def test_track_id_persists_through_full_occlusion():
    assert_matches(*track_shapes([Shape(5, 1, radius=(3, 2)), Shape(24, 0, BLUE, radius=(6, 5))], range(38)))


def test_split_propagates_backward_to_the_first_frame():
    assert_matches(*track_shapes([Shape(20, -0.5), Shape(27, 0.5, BLUE)], range(24)))


def test_thin_occluder_does_not_split_a_track():
    assert_matches(*track_shapes([Shape(8, 1, radius=(7, 3))], range(32), visible=np.abs(X - 24) > 1), min_recall=1)


def test_fragments_beside_a_wide_occluder_are_merged():
    assert_matches(*track_shapes([Shape(7, 1, radius=(6, 2))], range(34), visible=np.abs(X - 24) > 4), min_recall=1)


def test_small_component_joins_the_nearby_track():
    predicted, _ = track_shapes([Shape(10, 1, radius=(5, 4)), Shape(18, 1, BLUE, radius=(1, 1))], range(10))
    assert predicted.max() == 1


def test_new_object_does_not_reuse_a_lost_track():
    assert_matches(
        *track_shapes([Shape(8, hidden_frames=range(5, 20)), Shape(38, 0, BLUE, hidden_frames=range(10))], range(20))
    )


def test_track_ids_persist_through_large_motion_without_flow():
    assert_matches(*track_shapes([Shape(4, 10, y=4), Shape(44, -10, BLUE, y=15)], range(5), flow=False), min_recall=1)


def test_association_after_a_cut_uses_appearance_only():
    before = [Shape(10, hidden_frames=range(4, 8)), Shape(36, 0, BLUE, hidden_frames=range(4, 8))]
    after = [Shape(36, hidden_frames=range(4)), Shape(10, 0, GREEN, hidden_frames=range(4))]
    predicted, truth = track_shapes(before + after, range(8), cuts=[4])
    assert_matches(predicted, np.array([0, 1, 2, 1, 3])[truth], min_recall=1)


def test_reidentification_after_a_cut_minimizes_the_total_cost():
    """The larger shape is closest to the first track, but the smaller shape matches only that track."""
    before = [
        Shape(10, 0, (160, 40, 30), hidden_frames=range(2, 4)),
        Shape(36, 0, (196, 40, 30), hidden_frames=range(2, 4)),
    ]
    after = [
        Shape(10, 0, (176, 40, 30), radius=(5, 3), hidden_frames=range(2)),
        Shape(36, 0, (140, 40, 30), hidden_frames=range(2)),
    ]
    predicted, truth = track_shapes(before + after, range(4), cuts=[2])
    assert_matches(predicted, np.array([0, 1, 2, 2, 1])[truth], min_recall=1)


@pytest.mark.parametrize("boundary", [6, 12, 18])
def test_track_ids_persist_across_windows(boundary):
    shapes, tracker = (
        [Shape(6, 1, y=9), Shape(41, -1, BLUE), Shape(40, 0, GREEN, 2, (3, 1), hidden_frames=range(16))],
        InstanceTracker(),
    )
    windows = [track_shapes(shapes, frames, tracker=tracker) for frames in (range(boundary + 8), range(boundary, 32))]
    assert_matches(*map(np.concatenate, zip(*windows, strict=True)))


def test_overlapping_frames_transfer_ids_of_lost_tracks():
    shapes, tracker = [Shape(6, 1, y=4), Shape(41, -1, BLUE, 15)], InstanceTracker()
    first = track_shapes(shapes, range(12), tracker=tracker)
    tracker._tracker.tracks.clear()
    second = track_shapes(shapes, range(4, 20), tracker=tracker)
    assert_matches(*map(np.concatenate, zip(first, second, strict=True)), min_recall=1)


def test_track_ids_persist_across_skipped_and_empty_frames():
    shapes, tracker = (
        [Shape(6, 1, y=4, hidden_frames=range(6, 16)), Shape(41, -1, BLUE, 15, hidden_frames=range(6, 16))],
        InstanceTracker(),
    )
    windows = [track_shapes(shapes, frames, tracker=tracker) for frames in (range(6), range(8, 10), range(14, 22))]
    assert_matches(*map(np.concatenate, zip(*windows, strict=True)), min_recall=1)


def test_single_frame_is_split_at_gaps_and_necks():
    discs = [Shape(x, radius=(6, 6), disc=True) for x in (7, 19, 38)]
    assert_matches(*track_shapes(discs, range(1)), min_recall=0.95)


@pytest.mark.parametrize("kind", ["box", "click", "mask"])
def test_prompt_in_one_frame_splits_touching_objects(kind):
    shapes = [Shape(10, 1), Shape(19, 1, BLUE)]
    assert track_shapes(shapes, range(12))[0].max() == 1
    selections = {
        "box": [shapes[0].get_mask(6)],
        "click": [(Y == 10) & (X == 16), (Y == 10) & (X == 25)],
        "mask": [shape.get_mask(6) for shape in shapes],
    }
    assert_matches(*track_shapes(shapes, range(12), [make_prompt(6, inside, kind) for inside in selections[kind]]))


def test_box_merges_the_components_inside_it():
    shape, visible = Shape(20, radius=(8, 3)), np.abs(X - 20) > 0
    assert track_shapes([shape], range(1), visible=visible)[0].max() == 2
    prompts = [make_prompt(0, shape.get_mask(0), "box"), make_prompt(0, (Y == 10) & (X == 15), "click")]
    assert track_shapes([shape], range(1), prompts, visible)[0].max() == 1


def test_binary_mask_and_background_prompt_have_no_effect():
    shapes = [Shape(10), Shape(36)]
    prompts = [make_prompt(0, shapes[0].get_mask(0) | shapes[1].get_mask(0), "mask"), make_prompt(1, Y == 0, "box")]
    assert_matches(*track_shapes(shapes, range(2), prompts), min_recall=1)


@pytest.mark.parametrize("seed", range(3))
def test_random_masks_and_prompts_give_consecutive_ids(seed):
    rng = np.random.default_rng(seed)
    visible = (rng.random((6, 10, 24)) < 0.35).repeat(2, 1).repeat(2, 2).reshape(6, -1)
    kinds = rng.choice(["box", "click", "mask"], 9)
    prompts = [make_prompt(rng.integers(3), Shape(rng.integers(12, 30)).get_mask(0), kind) for kind in kinds]
    predicted, _ = track_shapes([Shape(24, radius=(20, 8))], range(6), prompts, visible)
    assert np.unique(predicted).tolist() == list(range(predicted.max() + 1))
