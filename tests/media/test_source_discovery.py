import hashlib
import random
from pathlib import Path, PurePosixPath

import pytest
from PIL import Image

from coseg_torch.errors import InputError
from coseg_torch.media import find_photos, find_sources
from coseg_torch.media.directory_scan import EXPORT_MARKER
from coseg_torch.media.names import fold_name, make_unique_names


def write_images(directory, *names):
    directory.mkdir(parents=True, exist_ok=True)
    for name in names:
        Image.new("RGB", (20, 10)).save(directory / name)


def find_source_names(inputs, **options):
    sources, skipped = find_sources(inputs, **options)
    assert skipped == []
    return [source.name for source in sources]


def test_names_are_paths_below_the_input(make_video, tmp_path):
    for name in ("in/clip 10.mp4", "in/clip 2.MOV", "in/day/a.b.mp4"):
        make_video(name)
    write_images(tmp_path / "in/stills", "1.png")
    assert find_source_names(tmp_path / "in") == ["clip 2", "clip 10", "day/a.b", "stills"]
    assert find_source_names([tmp_path / "in/day/a.b.mp4", str(tmp_path / "in/stills")]) == ["a.b", "stills"]
    assert find_source_names({"../mine": tmp_path / "in/day/a.b.mp4", "set": tmp_path / "in/day"}) == [
        "_/mine",
        "set/a.b",
    ]


def test_colliding_names_are_made_distinct(make_video, tmp_path):
    for name in ("one/a.mp4", "one/a.mov", "one/b.mp4", "two/b.mp4"):
        make_video(name)
    assert find_source_names([tmp_path / "one", tmp_path / "two"]) == ["a.mov", "a.mp4", "one/b", "two/b"]
    assert find_source_names([tmp_path / "two", tmp_path / "two/b.mp4", tmp_path / "one/../two"]) == ["b"]


def test_any_names_come_out_distinct_and_safe():
    rng, fragments = (
        random.Random(0),
        ["a", "A", ".", "..", "/", "\\", " ", "-1", "\n", "\udcff", "é", "e\u0301", "x" * 300],
    )
    for _ in range(200):
        inputs = [["".join(rng.choices(fragments, k=rng.randrange(4))) for _ in range(2)] for _ in range(8)]
        result = make_unique_names(inputs)
        assert len({fold_name(name) for name in result}) == 8
        for name in result:
            assert PurePosixPath("masks", name).parts[1:] == tuple(name.split("/"))
            assert all(part != ".." and part.isprintable() and len(part.encode()) < 256 for part in name.split("/"))


def test_frames_sort_naturally_and_keep_their_stems(tmp_path):
    write_images(tmp_path / "clip", "f_10.JPG", "f_2.png", "F_3.png", "f_3.jpg", ".hidden.png")
    (tmp_path / "clip/Thumbs.db").write_text("x")
    (source,), skipped = find_sources(tmp_path / "clip")
    assert [frame.stem for frame in source.iter_frames()] == ["f_2", "F_3.png", "f_3.jpg", "f_10"]
    assert (source.name, skipped) == ("clip", [])


def test_sidecar_files_are_ignored(make_video, tmp_path):
    for name in ("v1.mp4", "v2.mp4"):
        make_video(name)
    write_images(
        tmp_path, "v1.jpg", "v2.jpg", "v1.mp4.webp", "v2.mp4.webp", "v1-thumb.png", "v2-thumb.png", "cover.jpg"
    )
    for name in ("v1.info.json", "v1.en.vtt", "v1.description", "labels.csv", ".DS_Store", "._v1.mp4"):
        (tmp_path / name).write_text("x")
    assert find_source_names(tmp_path) == ["v1", "v2"]


def test_frames_beside_a_video_are_found(make_video, tmp_path):
    make_video("shot/preview.mp4")
    write_images(tmp_path / "shot", "001.png", "002.png", "preview.jpg")
    sources, _ = find_sources(tmp_path / "shot")
    assert [(source.name, source.count_frames()) for source in sources] == [("shot", 2), ("preview", 12)]


def test_results_are_never_input(make_video, tmp_path):
    make_video("a.mp4")
    for directory in ("out", "old", "interrupted", "."):
        write_images(tmp_path / directory / "masks/a", "00000.png", "00001.png")
    (tmp_path / "interrupted/coseg-cache").mkdir()
    for name in ("old/run.json", "old/frames.csv"):
        (tmp_path / name).touch()
    assert find_source_names(tmp_path, exclude=[tmp_path / "out"]) == ["a", "masks/a"]
    assert find_source_names(tmp_path, exclude=[tmp_path / "out", tmp_path]) == ["a"]
    make_video("old/videos/b.mp4")
    assert find_source_names(tmp_path / "old/videos", exclude=[tmp_path / "old"]) == ["b"]


def test_exports_are_read_only_when_given_directly(make_video, tmp_path):
    make_video("a.mp4")
    overlay = make_video("overlay.mp4")
    overlay.write_bytes(overlay.read_bytes() + (8 + len(EXPORT_MARKER)).to_bytes(4) + b"free" + EXPORT_MARKER)
    for directory in ("dataset", ".hidden/dataset"):
        write_images(tmp_path / directory / "images", "1.png", "2.png")
        (tmp_path / directory / "README.md").write_bytes(b"# Data set\r\n" + EXPORT_MARKER.replace(b"\n", b"\r\n"))
    assert find_source_names(tmp_path) == ["a"]
    assert find_source_names([overlay, tmp_path / "dataset"]) == ["overlay", "images"]


def test_links(make_video, tmp_path):
    (tmp_path / "b.mp4").symlink_to(make_video("a.mp4"))
    (tmp_path / "loop").symlink_to(tmp_path)
    (tmp_path / "gone.mp4").symlink_to(tmp_path / "nowhere")
    sources, skipped = find_sources(tmp_path)
    assert [source.name for source in sources] == ["a", "b"]
    assert [item.path for item in skipped] == [str(tmp_path / "gone.mp4")]


def test_no_usable_input_is_an_error(tmp_path):
    for inputs, cause in [(tmp_path, "no videos"), (tmp_path / "x.mp4", "x.mp4: no such file"), ([], "no input")]:
        with pytest.raises(InputError, match=cause):
            find_sources(inputs)
    with pytest.raises(InputError, match="not int"):
        find_sources(3)
    with pytest.raises(InputError, match="no images"):
        find_photos(tmp_path)


def test_photos(tmp_path):
    write_images(tmp_path / "party", "a.jpg", "a.png", "mask.png")
    Image.new("RGB", (30, 60)).save(tmp_path / "party/b.gif")
    (tmp_path / "party/a.MOV").touch()
    (tmp_path / "party/c.cr2").touch()
    source, skipped = find_photos(tmp_path / "party", exclude=[tmp_path / "party/mask.png"])
    frames = [(frame.stem, frame.size, frame.pixels.shape) for frame in source.iter_frames(max_pixels=450)]
    assert frames == [("a.jpg", (20, 10), (10, 20, 3)), ("a.png", (20, 10), (10, 20, 3)), ("b", (30, 60), (30, 15, 3))]
    assert (source.name, [item.path for item in skipped]) == ("party", [str(tmp_path / "party/c.cr2")])


def count_source_frames(inputs, **options):
    """Return each source's frame count, and the names of the skipped files."""
    sources, skipped = find_sources(inputs, **options)
    return {source.name: source.count_frames() for source in sources}, [Path(item.path).name for item in skipped]


def test_dotted_titles_are_read_and_hidden_videos_are_reported(make_video, tmp_path):
    titles = ["...and then [x5]", ".NET in 60 s", ".hack", "._. cat", "~$100 gadgets", "...playlist/a"]
    for title in [*titles, ".private/a", "thumbnails/b", ".Trash-1000/c", ".trashed-170-d"]:
        make_video(f"{title}.mp4", options={"qp": "0"}, frame_count=60)
    write_images(tmp_path / ".thumbnails", "1.png", "2.png")
    write_images(tmp_path / "dotted", ".a_1.png", ".a_2.png")
    for name in (".gitignore", "._.hack.mp4", ".gone.mp4.icloud", "~$labels.docx"):
        (tmp_path / name).write_text("x")
    actual, skipped_names = count_source_frames(tmp_path)
    assert actual == dict.fromkeys(titles, 60) | {"dotted": 2}
    assert sorted(skipped_names) == [".gone.mp4.icloud", ".private", "thumbnails"]
    assert count_source_frames([tmp_path / ".private"]) == ({"a": 60}, [])


def test_all_frames_beside_their_video_are_read(make_video, tmp_path):
    make_video("in/clip.mp4")
    write_images(tmp_path / "in", "clip.jpg", "clip-thumb.jpg", *(f"clip_{number}.jpg" for number in range(1, 106)))
    assert count_source_frames(tmp_path / "in") == ({"in": 105, "clip": 12}, [])
    make_video("loose/clip.mp4")
    write_images(tmp_path / "loose", *(f"{word}.jpg" for word in ("ant", "bee", "cat", "dog", "eel")))
    assert count_source_frames(tmp_path / "loose") == ({"clip": 12}, ["loose"])


def test_hashed_names_are_frames_whatever_lies_beside(make_video, tmp_path):
    hashes = [hashlib.md5(bytes([number])).hexdigest() for number in range(12)]
    write_images(tmp_path / "in", *(f"clip-{number:04}_jpg.rf.{item}.png" for number, item in enumerate(hashes)))
    write_images(tmp_path / "random", "qZx.png", "w-P.png", "aB.png")
    for directory in ("in", "random"):
        (tmp_path / directory / "boxes.npy").write_text("x")
    assert count_source_frames(tmp_path) == ({"in": 12, "random": 3}, ["boxes.npy"] * 2)
    make_video("in/other.mp4")
    assert count_source_frames(tmp_path / "in")[0] == {"in": 12, "other": 12}


@pytest.mark.parametrize(
    "stems",
    [
        [f"frame_{number * 4 / 100}" for number in range(60)],
        ["t0,25s", "t0,5s", "t1,125s", "t1,2s", "t10,0s"],
        ["0", "0.04", "0.2", "1", "1.5", "10"],
        [f"scene{content_box}.{frame}" for content_box in (1, 2) for frame in range(1, 13)],
        ["2020.1.5", "2020.1.12", "2020.2.1", "2020.11.3"],
        ["0.04", "0.10", "0.20", "1.00"],
    ],
)
def test_decimal_times_and_dotted_counters_are_in_order(tmp_path, stems):
    write_images(tmp_path, *(f"{stem}.png" for stem in stems))
    assert list(find_sources(tmp_path)[0][0].images) == stems


@pytest.mark.parametrize("earlier", [False, True])
def test_videos_in_output_directory_are_read_or_reported(make_video, tmp_path, earlier):
    out = tmp_path / "day"
    for name in ("a.mp4", "day/b.mp4", "day/overlay/b.mp4"):
        make_video(name)
    for directory in ("masks/b", "labels-masks", "coseg-cache/x", "."):
        write_images(out / directory, "00000.png", "00001.png")
    (out / "cvat.zip").write_text("x")
    exclude = [] if earlier else [out]
    assert count_source_frames(tmp_path, exclude=exclude) == ({"a": 12, "day": 2, "day/b": 12}, ["overlay"])
    assert count_source_frames([tmp_path, out / "overlay"], exclude=exclude)[1] == []


def test_mask_directories_are_excluded(make_video, tmp_path):
    make_video("a.mp4")
    write_images(tmp_path / "truth", "00000.png", "00001.png")
    assert count_source_frames(tmp_path, mask_paths=[tmp_path / "truth"]) == ({"a": 12}, [])


def test_a_video_among_photos_is_reported_unless_it_is_a_live_photo_s(tmp_path):
    write_images(tmp_path, "a.jpg", "...b.jpg", ".c.jpg")
    for name in ("a.MOV", "party.mp4"):
        (tmp_path / name).touch()
    source, skipped = find_photos(tmp_path)
    assert (list(source.images), [Path(item.path).name for item in skipped]) == (["...b", "a"], [".c.jpg", "party.mp4"])
