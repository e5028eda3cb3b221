"""The labels determine the category, regardless of motion and saliency."""

import numpy as np
import pytest
from PIL import Image

import coseg_torch
from coseg_torch import Label
from coseg_torch.demo import (
    BLUE,
    DEEP,
    GREEN,
    TEAL,
    Actor,
    Shot,
    make_linear_trajectory,
    make_static_trajectory,
    render_video,
)
from coseg_torch.media import write_video
from coseg_torch.pipeline import training
from coseg_torch.results import jaccard

DISTRACTOR = Actor("jellyfish", make_linear_trajectory(0.65, 0.3, 0.85, 0.7), 0.44)
VIDEO_FACTORIES = {
    "still": lambda: render_video(
        [Shot([Actor("fish", make_static_trajectory(0.27, 0.5), swims=False), DISTRACTOR], BLUE, pan=0)], 8
    ),
    "other": lambda: render_video(
        [Shot([Actor("fish", make_linear_trajectory(0.25, 0.6, 0.3, 0.4)), DISTRACTOR], GREEN)], 8, seed=1
    ),
    "distractor": lambda: render_video([Shot([DISTRACTOR], DEEP)], 8, seed=2),
    "pair": lambda: render_video(
        [
            Shot(
                [
                    Actor("fish", make_linear_trajectory(0.2, 0.3, 0.3, 0.3), 0.33),
                    Actor("fish", make_static_trajectory(0.75, 0.7), -0.33),
                ],
                TEAL,
            )
        ],
        8,
        seed=3,
    ),
    "close": lambda: render_video([Shot([Actor("fish", make_static_trajectory(0.25, 0.5), 2.5)], TEAL)], 4, seed=4),
}
FRAME_LABELS = [Label("still", 2), Label("other", 5), Label("distractor", 3, False)]


@pytest.fixture(scope="module")
def videos():
    return {name: make() for name, make in VIDEO_FACTORIES.items()}


@pytest.fixture(scope="module")
def run(videos, require_weights, tmp_path_factory):
    require_weights("dinov2")
    common_options = {"preset": "fast", "flow": "dis", "progress": False, "cache_dir": tmp_path_factory.mktemp("cache")}

    common_options |= {"naming": False, "training_masks": 2}  # test_search.py covers names, without the networks

    def run_on_videos(labels, names=("still", "other", "distractor", "pair"), **options):
        return coseg_torch.discover({name: videos[name].pixels for name in names}, labels, **common_options, **options)

    return run_on_videos


def compute_mean_jaccard(video, truth):
    return np.mean([jaccard(record.mask, mask) for record, mask in zip(video, truth, strict=True)])


def read_mask_values(record):
    return np.array(Image.open(record.mask_path))


def get_box(mask):
    rows, columns = np.nonzero(mask)
    return columns.min(), rows.min(), np.ptp(columns) + 1, np.ptp(rows) + 1


def test_static_target_and_second_instance_are_segmented_without_the_distractor(run, videos):
    result = run(FRAME_LABELS)
    assert (
        min(compute_mean_jaccard(result[name], videos[name].get_masks("fish")) for name in ("still", "other", "pair"))
        > 0.75
    )
    assert result["distractor"].present_frames == 0


def test_object_may_fill_the_frame(run, videos):
    truth = videos["close"].get_masks("fish")
    result = run([*FRAME_LABELS, Label("close", 0, box=(0, 0, 256, 144))], ("still", "other", "distractor", "close"))
    assert truth.mean() > 0.9 and compute_mean_jaccard(result["close"], truth) > 0.9


def test_ambiguous_labels_raise_a_question_that_a_click_resolves(run, videos):
    both = ("still", "other")
    (question,) = run(FRAME_LABELS[:2], both).info.questions
    for kind, other in (("fish", "jellyfish"), ("jellyfish", "fish")):
        rows, columns = np.nonzero(videos[question.video].get_masks(kind)[question.frame])
        click = Label(question.video, question.frame, click=(np.median(columns), np.quantile(rows, 0.3)))
        result = run([*FRAME_LABELS[:2], click], both)
        assert (
            not result.info.questions
            and min(compute_mean_jaccard(result[n], videos[n].get_masks(kind)) for n in both) > 0.45
        )
        assert max(compute_mean_jaccard(result[n], videos[n].get_masks(other)) for n in both) < 0.01


def test_categories_compete_and_the_model_keeps_their_names(run, videos):
    kinds = ["jellyfish", "fish"]
    result = run([Label("other", 5, category=kind, box=get_box(videos["other"].get_masks(kind)[5])) for kind in kinds])
    applied = coseg_torch.apply(result, {"still": videos["still"].pixels}, flow="dis", progress=False)
    for record in (result["still"][4], applied["still"][4]):
        assert [(one.value, one.category) for one in record.objects] == [(1, "jellyfish"), (2, "fish")]
        assert (
            min(jaccard(read_mask_values(record) == n, videos["still"].get_masks(k)[4]) for n, k in enumerate(kinds, 1))
            > 0.6
        )
    assert {one.category for record in result["distractor"] for one in record.objects} == {"jellyfish"}


def test_instances_keep_their_tracks(run, videos):
    video = run(FRAME_LABELS, instances=True)["pair"]
    for actor in (1, 2):
        found = {
            np.bincount(read_mask_values(r)[ids == actor]).argmax()
            for r, ids in zip(video, videos["pair"].ids, strict=True)
        }
        assert len(found) == 1 and 0 not in found
    assert all(len(record.objects) == 2 for record in video)


def test_corrected_mask_is_kept_and_propagates(run, videos, tmp_path):
    first, truth = (
        run(FRAME_LABELS, out=tmp_path),
        videos["still"].get_masks("fish") | videos["still"].get_masks("jellyfish"),
    )
    before, path = compute_mean_jaccard(first["still"], truth), first["still"][4].mask_path
    Image.fromarray(truth[4].astype(np.uint8) * 255).save(path)
    second = run(FRAME_LABELS, out=tmp_path)
    assert (second["still"][4].mask == truth[4]).all() and compute_mean_jaccard(second["still"], truth) > max(
        0.75, before + 0.1
    )


def test_wrong_mask_scores_lower_than_correct_masks(run):
    result = run([*FRAME_LABELS[:2], Label("distractor", 3, False), Label("distractor", 7, click=(10, 130))])
    assert result["distractor"][7].objects[0].score < min(record.objects[0].score for record in result["other"])


def test_all_of_200_labels_are_used_for_training(run_discover, fish_video, monkeypatch):
    seen, train = [], training.train_category
    monkeypatch.setattr(
        training, "train_category", lambda targets, *rest: seen.extend(targets) or train(targets, *rest)
    )
    small = fish_video.pixels[:, ::4, ::4]
    inputs = {"fish": small[:4], "sea": np.tile(small[:, :12, :20], (17, 1, 1, 1))[:196]}
    labels = {"fish": dict.fromkeys(range(4), True), "sea": dict.fromkeys(range(196), False)}
    assert run_discover(inputs, labels, superpixel_count=100, whole_patches=40)["fish"].present_frames == 4
    assert len(seen) == 200 and all(target.background.any() for target in seen)


def test_shots_of_one_video_may_have_different_letterboxes(run_discover, fish_video, tmp_path):
    pillarboxed = fish_video.pixels.copy()
    pillarboxed[:, :, :48] = pillarboxed[:, :, -48:] = 0
    shifted = np.roll(fish_video.pixels[-5:, ::-1], -50, 2)
    write_video(tmp_path / "clip.mp4", np.concatenate([pillarboxed, shifted]), 24)
    (video,) = run_discover(tmp_path / "clip.mp4", {"clip": {3: True}}, context=False).videos.values()
    assert video.present_frames == 17 and video[14].mask[:, :48].any()
