import cv2
import numpy as np
import pytest

from coseg_torch.annotations import resolve_labels
from coseg_torch.demo import Actor, Shot, make_linear_trajectory, make_static_trajectory, render_demo, render_video
from coseg_torch.media import find_sources


@pytest.fixture(scope="module", params=[8, 25])
def demo(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("demo")
    render_demo(directory, size=(213, 120), frames=request.param)
    sources, skipped = find_sources(directory / "videos")
    assert skipped == []
    truth = {
        source.name: np.stack(
            [cv2.imread(str(path), 0) > 0 for path in sorted(directory.glob(f"truth/{source.name}/*"))]
        )
        for source in sources
    }
    assert all(masks.shape == (request.param, 120, 214) for masks in truth.values())
    labels = {}
    for label in resolve_labels(sources, [], directory / "labels.csv"):
        labels.setdefault(label.video, {})[label.frames[0]] = label.present
    return sources, truth, labels


def test_ground_truth_matches_the_orange_pixels(demo):
    sources, truth, _ = demo
    for source in sources:
        pixels = np.stack([frame.pixels for frame in source.iter_frames()]).astype(int)
        orange, masks = pixels[..., 0] - pixels[..., 2] > 110, truth[source.name]
        assert (orange & ~masks).sum() <= 0.01 * masks.sum()
        assert (orange & masks).sum() >= 0.4 * masks.sum()


def test_labels_match_the_ground_truth(demo):
    _, truth, labels = demo
    assert len(labels) == 2
    for name, frames in labels.items():
        assert sorted(frames.values()) == [False, True]
        assert all(truth[name][frame].any() == present for frame, present in frames.items())


def test_distractor_is_in_every_labeled_frame(demo):
    sources, _, labels = demo
    for source in sources:
        for frame in source.iter_frames(None, sorted(labels.get(source.name, []))):
            red, green, blue = frame.pixels.astype(int).transpose(2, 0, 1)
            assert ((red - green > 30) & (blue - green > 30)).mean() > 0.02


def test_fish_exits_reenters_and_is_absent_from_one_video(demo):
    presence = {name: masks.any(axis=(1, 2)) for name, masks in demo[1].items()}
    assert [name for name in presence if not presence[name].any()] == ["open-water"]
    assert presence["lagoon"][[0, -1]].all() and not presence["lagoon"].all()


def test_seed_determines_the_videos(tmp_path):
    def render_fingerprints(name, seed):
        render_demo(tmp_path / name, seed, size=(96, 54), frames=8)
        return [source.get_fingerprint() for source in find_sources(tmp_path / name / "videos")[0]]

    assert render_fingerprints("a", 0) == render_fingerprints("b", 0) != render_fingerprints("c", 1)


def test_static_actor_is_constant_beside_a_moving_actor():
    still, moving = (
        Actor("fish", make_static_trajectory(0.25, 0.5), swims=False),
        Actor("jellyfish", make_linear_trajectory(0.65, 0.3, 0.85, 0.7)),
    )
    video = render_video([Shot([still, moving], pan=0)], 3, (96, 54))
    fish, jellyfish = video.get_masks("fish"), video.get_masks("jellyfish")
    assert fish.any() and (fish == fish[0]).all() and (video.pixels[:, fish[0]] == video.pixels[0, fish[0]]).all()
    assert (jellyfish[0] != jellyfish[-1]).sum() > jellyfish[0].sum()


def test_later_actor_occludes_the_earlier_actor():
    actors = [
        Actor("fish", make_linear_trajectory(0.2, 0.5, 0.8, 0.5), 0.3),
        Actor("fish", make_linear_trajectory(0.8, 0.5, 0.2, 0.5), -0.3),
    ]
    behind, front = ((render_video([Shot(actors)], 3, (96, 54)).ids == number).sum(axis=(1, 2)) for number in (1, 2))
    assert behind[1] < 0.4 * behind[0] and front[1] > 0.9 * front[0]


def test_a_large_actor_fills_the_frame():
    assert (
        render_video([Shot([Actor("fish", make_static_trajectory(0.25, 0.5), 2.5)])], 1, (96, 54))
        .get_masks("fish")
        .mean()
        > 0.97
    )
