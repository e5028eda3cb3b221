import numpy as np
import pytest
from PIL import Image

from coseg_torch import InputError, Label, apply, cosegment_photos, discover
from coseg_torch.features.extractor import FeatureExtractor
from coseg_torch.photos.propagation import SeedPropagation
from coseg_torch.results import jaccard
from tests.fakes import NETWORKS

SMALL_OPTIONS = {"preset": "paper", "superpixel_count": 300, "closeup_patches": 150, "device": "cpu", "progress": False}


@pytest.mark.parametrize("preset", ["default", "paper"])
def test_template_segments_its_subject_and_leaves_other_photos_empty(preset, photo_collection, require_weights, device):
    require_weights(*NETWORKS * (preset != "paper"))
    directory, truths = photo_collection
    result = cosegment_photos(directory, (directory / "0.png", truths[0]), preset=preset, device=device)
    assert np.array_equal(result[0].mask, truths[0])
    assert min(jaccard(record.mask, truth) for record, truth in zip(result, truths, strict=True)) > 0.8


def test_mixed_sizes_and_exif_rotation(photo_collection, tmp_path, require_weights):
    require_weights(*NETWORKS)
    directory, truths = photo_collection
    exif = Image.Exif()
    exif[0x0112] = 6
    with Image.open(directory / "1.png") as photo:
        photo.rotate(90, expand=True).save(tmp_path / "a.jpg", exif=exif)
        photo.resize((2560, 1440)).save(tmp_path / "b.jpg")
    turned, large = cosegment_photos(tmp_path, (directory / "0.png", truths[0]), preset="fast")
    assert jaccard(turned.mask, truths[1]) > 0.85 and jaccard(large.mask[5::10, 5::10], truths[1]) > 0.85


def test_each_template_adds_its_subject(require_weights):
    require_weights(*NETWORKS)
    rng, (y, x) = np.random.default_rng(0), np.indices((120, 160))
    shapes = [np.hypot(x - at, y - 60) < 30 for at in (60, 95)] + [(abs(x - at) < 14) & (y > 20) for at in (50, 99)]
    colors = [(230, 30, 30)] * 2 + [(250, 250, 60)] * 2
    photos = [
        np.where(shape[..., None], color, rng.integers(70, 90, (120, 160, 3))).astype(np.uint8)
        for shape, color in zip(shapes, colors, strict=True)
    ]
    result = cosegment_photos(photos[1::2], list(zip(photos[::2], shapes[::2], strict=True)), preset="fast")
    assert min(jaccard(record.mask, shape) for record, shape in zip(result, shapes[1::2], strict=True)) > 0.85


def test_blank_and_tiny_photos_stay_empty(photo_collection):
    directory, truths = photo_collection
    photos = [np.zeros((*size, 3), np.uint8) for size in ((16, 16), (12, 200), (200, 12), (90, 90))]
    assert not any(
        record.present for record in cosegment_photos(photos, (directory / "0.png", truths[0]), preset="paper")
    )


def make_shape_photos(count, seed=0):
    """Photos of a red disc and a yellow bar on noise, with both masks. The last photo shows neither."""
    rng, (y, x) = np.random.default_rng(seed), np.indices((96, 144))
    photos, discs, bars = [], [], []
    for number in range(count):
        (left, right), (high, low) = rng.permutation([38, 106]), rng.integers(36, 60, 2)
        discs.append((np.hypot(x - left, y - high) < 22) & (number < count - 1))
        bars.append((abs(x - right) < 12) & (abs(y - low) < 26) & (number < count - 1))
        photo = rng.integers(70, 90, (96, 144, 3), np.uint8)
        photo[discs[-1]], photo[bars[-1]] = (230, 30, 30), (250, 250, 60)
        photos.append(photo)
    return photos, discs, bars


def make_prompt_label(kind, frame, mask, **more):
    ys, xs = np.nonzero(mask)
    box = (xs.min(), ys.min(), np.ptp(xs) + 1, np.ptp(ys) + 1)
    prompt = {"mask": mask, "box": tuple(map(float, box)), "click": (float(xs.mean()), float(ys.mean()))}[kind]
    return Label("photos", frame, **{kind: prompt}, **more)


def compute_min_jaccard(result, truths):
    return min(jaccard(record.mask, truth) for record, truth in zip(result, truths, strict=True))


@pytest.mark.parametrize("kind", ["click", "box", "mask"])
def test_prompt_selects_one_of_two_objects(kind):
    photos, discs, _ = make_shape_photos(4)
    assert (
        compute_min_jaccard(
            cosegment_photos(photos, labels=[make_prompt_label(kind, 0, discs[0])], **SMALL_OPTIONS), discs
        )
        > 0.8
    )


def test_frame_labels_select_the_object_missing_from_the_absent_photo():
    photos, discs, _ = make_shape_photos(5)
    photos[2][discs[2]], discs[2] = 80, discs[4]
    labels = [Label("photos", 0), Label("photos", 1), Label("photos", 2, False)]
    assert compute_min_jaccard(cosegment_photos(photos, labels=labels, **SMALL_OPTIONS), discs) > 0.8


def test_common_object_is_selected_without_labels():
    photos, discs, bars = make_shape_photos(4)
    for photo, bar in zip(photos, bars, strict=True):
        photo[bar] = 80
    assert compute_min_jaccard(cosegment_photos(photos, **SMALL_OPTIONS), discs) > 0.8


def test_two_category_model_applies_to_new_photos():
    photos, discs, bars = make_shape_photos(3)
    labels = [
        make_prompt_label("mask", 0, discs[0], category="disc"),
        make_prompt_label("box", 1, bars[1], category="bar"),
    ]
    trained = cosegment_photos(photos, labels=labels, **SMALL_OPTIONS)
    new = make_shape_photos(3, seed=1)
    for result, (_, *truths) in (
        (trained, (photos, discs, bars)),
        (apply(trained, new[0], photos=True, **SMALL_OPTIONS), new),
    ):
        for value, masks in enumerate(truths, 1):
            values = (np.array(Image.open(record.mask_path)) for record in result)
            assert min(jaccard(own == value, mask) for own, mask in zip(values, masks, strict=True)) > 0.8


def test_instances_in_a_photo_get_distinct_values():
    photos, discs, _ = make_shape_photos(3)
    photos[1][discs[1][:, ::-1]] = (230, 30, 30)
    result = cosegment_photos(photos, labels=[make_prompt_label("mask", 0, discs[0])], instances=True, **SMALL_OPTIONS)
    values = np.array(Image.open(result[1].mask_path))
    found = [np.bincount(values[disc]).argmax() for disc in (discs[1], discs[1][:, ::-1])]
    assert all(found) and found[0] != found[1]


def test_groups_are_bounded_and_a_label_reaches_all_of_them(monkeypatch):
    monkeypatch.setattr("coseg_torch.pipeline.photo_inference.MAX_GROUP_SIZE", 3)
    sizes, run = [], SeedPropagation.run
    monkeypatch.setattr(
        SeedPropagation, "run", lambda self, rounds: sizes.append(len(self.photos)) or run(self, rounds)
    )
    photos, discs, _ = make_shape_photos(7)
    assert (
        compute_min_jaccard(
            cosegment_photos(photos, labels=[make_prompt_label("mask", 3, discs[3])], **SMALL_OPTIONS), discs
        )
        > 0.8
    )
    assert max(sizes) <= 3 and sum(sizes) == 7


def test_only_an_added_photo_is_encoded(tmp_path, monkeypatch):
    photos, discs, _ = make_shape_photos(4)
    cosegment_photos(photos[1:], (photos[1], discs[1]), cache_dir=tmp_path, **SMALL_OPTIONS)
    encoded, encode = [], FeatureExtractor.encode_frames
    monkeypatch.setattr(
        FeatureExtractor,
        "encode_frames",
        lambda self, frames, *grid: encoded.extend(frames) or encode(self, frames, *grid),
    )
    cosegment_photos(photos, (photos[1], discs[1]), cache_dir=tmp_path, **SMALL_OPTIONS)
    assert [frame.shape for frame in encoded].count(photos[0].shape) == 1
    assert len(encoded) == 2  # the full photo and its crop


@pytest.mark.parametrize("setting", [{"key_gap": 2.0}, {"context": True}, {"every": 2}])
def test_video_settings_are_rejected(setting):
    with pytest.raises(InputError, match="for videos, not photos"):
        cosegment_photos(make_shape_photos(2)[0], **SMALL_OPTIONS | setting)


def test_video_model_without_weights_applies_to_photos():
    photos, discs, _ = make_shape_photos(4)
    labels = [Label("clip", 0, mask=discs[0])]
    model = discover({"clip": np.stack(photos[:1] * 3)}, labels, **SMALL_OPTIONS)
    assert compute_min_jaccard(apply(model, photos, photos=True, **SMALL_OPTIONS), discs) > 0.7


def test_models_transfer_between_videos_and_photos(photo_collection, demo_directory, require_weights):
    require_weights(*NETWORKS)
    directory, truths = photo_collection
    video, options = demo_directory / "videos/reef.mp4", {"preset": "fast", "device": "cpu", "progress": False}
    options |= {"naming": False, "training_masks": 1}
    from_video = discover(video, [Label("reef", 6, mask=truths[0])], **options)
    assert compute_min_jaccard(apply(from_video, directory, photos=True, **options), truths) > 0.7
    records = apply(cosegment_photos(directory, (directory / "0.png", truths[0]), **options), video, **options)
    assert jaccard(records[11].mask, truths[1]) > 0.7 and not records[0].present
