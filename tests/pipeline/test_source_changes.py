import shutil

import pytest

from coseg_torch import InputError, cosegment_photos

LABELS = {"reef": {7: True}}


@pytest.fixture
def videos(demo_directory, tmp_path):
    (tmp_path / "videos").mkdir()
    return [shutil.copy(demo_directory / f"videos/{name}.mp4", tmp_path / "videos") for name in ("reef", "open-water")]


def overwrite_at_stage(expected_stage, source, destination):
    """Return a progress callback that copies `source` over `destination`, once."""
    pending = [source]

    def report_progress(stage, done, total):
        if stage == expected_stage and pending:
            shutil.copy(pending.pop(), destination)

    return report_progress


@pytest.mark.parametrize("stage", ["Looking", "Drawing masks"])
def test_changed_video_is_named_and_skipped(stage, run_discover, videos):
    result = run_discover(videos, LABELS, progress=overwrite_at_stage(stage, *videos), context=False)
    assert list(result.videos) == ["reef"] and result["reef"].present_frames
    assert [(file.path, "changed" in file.cause) for file in result.info.skipped] == [(videos[1], True)]


def test_change_of_the_only_labeled_video_is_an_error(run_discover, videos):
    with pytest.raises(InputError, match=r"reef\.mp4.*changed.*labelled present"):
        run_discover(videos, LABELS, progress=overwrite_at_stage("Looking", *reversed(videos)))


def test_changed_photo_is_skipped_alone(photo_collection, tmp_path):
    directory, masks = photo_collection
    photos = [shutil.copy(directory / f"{number}.png", tmp_path) for number in range(3)]
    progress = overwrite_at_stage("Looking", directory / "5.png", photos[2])
    options = {"preset": "paper", "superpixel_count": 300, "closeup_patches": 100, "progress": progress}
    result = cosegment_photos(tmp_path, (directory / "0.png", masks[0]), **options)
    assert [record.frame for record in result] == [0, 1]
    assert [file.path for file in result.info.skipped] == [photos[2]]
