import os
import pickle
import shutil

import pytest
from PIL import Image

from coseg_torch.media import SourceChangedError, find_photos, find_sources


@pytest.mark.parametrize("change", ["overwrite", "rename", "remove", "append"])
def test_a_changed_video_yields_no_further_frame(make_video, change):
    path, other = make_video("a.mp4"), make_video("b.mp4", size=(48, 64))
    (source,), _ = find_sources(path)
    source.get_fingerprint()
    frames = source.iter_frames()
    next(frames)
    {
        "overwrite": lambda: shutil.copyfile(other, path),
        "rename": lambda: other.replace(path),
        "remove": path.unlink,
        "append": lambda: path.write_bytes(path.read_bytes() + bytes(8)),
    }[change]()
    for stream in frames, source.iter_frames(indices=[3]), pickle.loads(pickle.dumps(source)).iter_content_frames():
        with pytest.raises(SourceChangedError, match=r"a\.mp4: the file changed") as caught:
            next(stream)
    assert pickle.loads(pickle.dumps(caught.value)).skipped_file.path == str(path)


def test_content_decides_once_it_is_hashed(make_video):
    path = make_video("a.mp4")
    (source,), _ = find_sources(path)
    source.get_fingerprint()
    os.utime(path, (1, 1))
    assert len(list(source.iter_frames())) == 12
    other = path.with_name("other")
    other.write_bytes(path.read_bytes()[::-1])
    os.utime(other, (1, 1))
    other.replace(path)
    with pytest.raises(SourceChangedError):
        source.check_unchanged()


def test_a_file_that_changes_before_it_is_hashed_has_no_fingerprint(make_video):
    (source,), _ = find_sources(make_video("a.mp4"))
    make_video("a.mp4", 20)
    with pytest.raises(SourceChangedError):
        source.get_fingerprint()


def test_a_changed_photo_can_be_skipped(tmp_path):
    for stem in "abc":
        Image.new("RGB", (20, 10)).save(tmp_path / f"{stem}.png")
    source, _ = find_photos(tmp_path)
    fingerprint = source.get_fingerprint()
    Image.new("RGB", (200, 10), "red").save(tmp_path / "b.png")
    with pytest.raises(SourceChangedError, match=r"b\.png"):
        list(source.iter_frames())
    source.skip_changed_images()
    source.check_unchanged()
    assert [frame.stem for frame in source.iter_frames()] == ["a", "c"] and source.get_fingerprint() != fingerprint
    assert [error.path for error in source.read_errors] == [str(tmp_path / "b.png")]
