"""version2.zip holds a result that release 0.2.0 wrote from `write_shapes`, with four corrections.

The last run trained on a/00000 and did not cover gone/00003. a/00003 and sub/é/00002 were edited after it.
"""

import zipfile
from pathlib import Path

import numpy as np
import pytest

from coseg_torch.annotations import Label
from coseg_torch.results import EXPORT_FORMATS, Question, Result, export, find_stale_causes, load_corrections

pytestmark = pytest.mark.filterwarnings("ignore:.*no longer matches")
CATEGORIES = ["cat", "bird"]
VIDEOS = ["a", "sub/é", "gone"]


@pytest.fixture
def version2_directory(tmp_path):
    with zipfile.ZipFile(Path(__file__).with_name("version2.zip")) as archive:
        archive.extractall(tmp_path)
    return tmp_path / "run"


@pytest.fixture
def corrections(builder):
    return {
        ("a", 0): np.roll(builder.make_values(0), 1, 1),
        ("a", 3): builder.make_values(2),
        ("sub/é", 2): builder.make_values(3),
        ("gone", 3): builder.make_values(0),
    }


def check_masks(result, builder, corrections):
    for record in result:
        expected = corrections.get((record.video, record.frame), builder.make_values(record.frame))
        assert np.array_equal(record.values, expected)
        assert record.corrected == ((record.video, record.frame) in corrections)
        assert [item.category for item in record.objects] == [CATEGORIES[v - 1] for v in np.unique(expected)[1:]]


def test_version2_opens_and_exports_unchanged(version2_directory, tmp_path, builder, corrections):
    before = {path: path.read_bytes() for path in version2_directory.rglob("*") if path.is_file()}
    result = Result.load(version2_directory)
    assert (len(result), result.categories, result.outdated) == (8, CATEGORIES, ["corrections"])
    assert result.info.questions == [Question("cat", "a", 1, "Which one?")]
    labels = [Label("a", 3, False, "cat"), Label("sub/é", 1, category="bird", mask=builder.make_values(1) == 2)]
    assert find_stale_causes(result, labels, builder.make_sources(VIDEOS[:2]), "fast") == ["corrections"]
    check_masks(result, builder, corrections)
    labels = load_corrections(version2_directory, builder.make_sources(VIDEOS))
    assert {(label.video, label.frames[0]) for label in labels} == corrections.keys()
    inputs = [builder.make_clip("0000", seed=seed)[0] for seed in range(2)]
    for format in EXPORT_FORMATS:
        assert any(export(result, format, tmp_path / format, inputs=inputs).iterdir())
    check_masks(result.save(tmp_path / "copy"), builder, corrections)
    assert before == {path: path.read_bytes() for path in version2_directory.rglob("*") if path.is_file()}


def test_rerun_keeps_all_version2_corrections(version2_directory, builder, corrections):
    result = builder.write_shapes(version2_directory, CATEGORIES, sources=builder.make_sources(VIDEOS))
    assert (len(result), result.outdated) == (12, [])
    check_masks(result, builder, corrections)
    files = {path.relative_to(version2_directory).as_posix() for path in version2_directory.glob("masks/**/*.png")}
    assert files == {f"masks/{r.video}/{r.stem}.png" for r in result if r.present or r.corrected}
    assert len(files) == 11
