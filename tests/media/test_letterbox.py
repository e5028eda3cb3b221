import av
import cv2
import numpy as np
import pytest
from PIL import Image

from coseg_torch.media import find_photos, find_sources, write_video

WIDTH, HEIGHT = 160, 120


def make_panning_frames(seed=0, count=10, step=7):
    """Frames of a camera pan over multi-scale noise."""
    rng = np.random.default_rng(seed)
    layers = [cv2.resize(rng.random((cells, 2 * cells, 3)), (2 * WIDTH, HEIGHT)) for cells in (3, 12, 60)]
    panorama = (30 + 120 * layers[0] + 50 * layers[1] + 50 * layers[2]).astype(np.uint8)
    return [panorama[:, step * index :][:, :WIDTH].copy() for index in range(count)]


def pad_image(image, size, corner, fill):
    """`fill` is a color, or "blur" for a blurred copy that covers the frame."""
    if fill == "blur":
        zoom = max(size[0] / image.shape[1], size[1] / image.shape[0]) + 0.01
        large = cv2.GaussianBlur(cv2.resize(image, None, fx=zoom, fy=zoom), (0, 0), 7)
        top, left = (len(large) - size[1]) // 2, (large.shape[1] - size[0]) // 2
        frame = (0.8 * large[top : top + size[1], left : left + size[0]]).astype(np.uint8)
    else:
        frame = np.full((size[1], size[0], 3), fill, np.uint8)
    frame[corner[1] :, corner[0] :][: len(image), : image.shape[1]] = image
    return frame


def list_boxes(source):
    return [frame.content_box for frame in source.iter_content_frames(5000)]


def get_only_box(source):
    (box,) = set(list_boxes(source))
    return box


@pytest.fixture
def encode_source(tmp_path):
    def encode(frames):
        write_video(tmp_path / "clip.mp4", frames)
        return find_sources(tmp_path / "clip.mp4")[0][0]

    return encode


@pytest.mark.parametrize(
    ("size", "corner", "fill"),
    [
        ((160, 284), (0, 82), 0),
        ((160, 284), (0, 31), 0),
        ((160, 284), (0, 0), 0),
        ((214, 120), (27, 0), 16),
        ((200, 150), (20, 15), 255),
        ((160, 160), (0, 20), (200, 30, 90)),
        ((160, 284), (0, 82), "blur"),
        ((284, 120), (62, 0), "blur"),
        ((200, 150), (20, 15), "blur"),
    ],
)
def test_bars_borders_and_fill_are_cropped(encode_source, size, corner, fill):
    source = encode_source([pad_image(image, size, corner, fill) for image in make_panning_frames()])
    assert np.abs(np.subtract(get_only_box(source), (*corner, WIDTH, HEIGHT))).max() <= 2
    frame = next(source.iter_frames(content_box=lambda _: (*corner, WIDTH, HEIGHT)))
    assert (frame.size, frame.content_box) == (size, (*corner, WIDTH, HEIGHT))
    assert np.abs(frame.pixels - make_panning_frames()[0].astype(int)).mean() < 6


@pytest.mark.parametrize("fill", [0, 255, "blur"])
def test_captions_and_a_fade_do_not_hide_bars(encode_source, fill):
    frames = [pad_image(image, (160, 284), (0, 82), fill) for image in make_panning_frames()]
    for frame in frames:
        frame[50:66, 10:150] = 128
        cv2.putText(frame, "wait for it", (14, 63), 0, 0.5, (255, 255, 0))
    assert (
        np.abs(np.subtract(list_boxes(encode_source([frames[0] * 0, *frames]))[1:], (0, 82, WIDTH, HEIGHT))).max() <= 2
    )


def test_a_border_inside_bars_and_dark_content(encode_source):
    framed = [
        pad_image(pad_image(image, (180, 140), (10, 10), 255), (180, 320), (0, 90), 0)
        for image in make_panning_frames()
    ]
    assert get_only_box(encode_source(framed)) == (10, 100, WIDTH, HEIGHT)
    dark = [pad_image(image // 8, (160, 284), (0, 82), 0) for image in make_panning_frames()]
    assert get_only_box(encode_source(dark)) == (0, 82, WIDTH, HEIGHT)


def make_unpadded_frames(kind):
    frames = make_panning_frames(step=0 if kind in ("door", "arch") else 7)
    for index, frame in enumerate(frames):
        if kind == "plain sky":
            frame[:50] = 250
        elif kind == "night sky with a plane":
            frame[:50] = 0
            frame[12:17, 10 * index :][:, :9] = 200
        elif kind == "spotlight":
            frame[:] = frame * cv2.GaussianBlur(
                cv2.circle(np.zeros(frame.shape), (80, 60), 40, (1, 1, 1), -1), (0, 0), 5
            )
        elif kind == "shallow focus":
            sharp = cv2.circle(np.zeros(frame.shape, np.uint8), (80, 60), 35, (1, 1, 1), -1)
            frame[:] = np.where(sharp, frame, cv2.GaussianBlur(frame, (0, 0), 7))
        elif kind == "door":
            frame[:, :45] = frame[:, -45:] = np.linspace(200, 240, HEIGHT)[:, None, None]
        elif kind == "arch":
            frame[:, :45] = frame[:30] = 0
            frame[:30, 100:] = 90
        elif kind == "backdrop":
            frame[:] = 90
            frame[40:80, 10 * index :][:, :40] = (220, 40, 40)
        elif kind == "title card":
            frame[:] = 0
            cv2.putText(frame, "THE END", (10, 70), 0, 1, (255, 255, 255), 3)
        elif kind == "blank":
            frame[:] = 0
    return frames


@pytest.mark.parametrize(
    "kind",
    [
        *("plain sky", "night sky with a plane", "spotlight", "shallow focus", "door", "arch", "backdrop"),
        *("title card", "blank"),
    ],
)
def test_unpadded_content_is_not_cropped(encode_source, kind):
    assert get_only_box(encode_source(make_unpadded_frames(kind))) == (0, 0, WIDTH, HEIGHT)


@pytest.mark.parametrize("fill", [0, 255, "blur"])
@pytest.mark.parametrize("full_width_count", [1, 9])
def test_each_shot_has_its_own_box(encode_source, fill, full_width_count):
    padded = [pad_image(image[:, 40:120], (WIDTH, HEIGHT), (40, 0), fill) for image in make_panning_frames(0, 70, 2)]
    source = encode_source(padded[:60] + make_panning_frames(1, full_width_count) + padded[60:])
    frames = list(source.iter_content_frames(5000))
    boxes = [frame.content_box for frame in frames]
    expected = [(40, 0, 80, HEIGHT)] * 60 + [(0, 0, WIDTH, HEIGHT)] * full_width_count + [(40, 0, 80, HEIGHT)] * 10
    assert np.abs(np.subtract(boxes, expected)).max() <= 2 and len(set(boxes[:60])) == 1
    for frame in source.iter_frames(5000, [3, 60, 69], boxes.__getitem__):
        assert np.array_equal(frame.pixels, frames[frame.index].pixels)


def test_a_dark_full_width_shot_keeps_an_object_at_its_side(encode_source):
    padded = [pad_image(image[:, 40:120], (WIDTH, HEIGHT), (40, 0), 0) for image in make_panning_frames()]
    dark = cv2.circle(np.zeros((HEIGHT, WIDTH, 3), np.uint8), (15, 60), 6, (220, 200, 40), -1)
    assert set(list_boxes(encode_source(padded + [dark] * 4))[10:]) == {(0, 0, WIDTH, HEIGHT)}


def test_a_dissolve_to_full_width_ends_the_crop(encode_source):
    padded = pad_image(make_panning_frames()[0][:, 40:120], (WIDTH, HEIGHT), (40, 0), 0)
    full_width = make_panning_frames(1)[0]
    weights = [0] * 55 + list(np.linspace(0, 1, 30))
    boxes = list_boxes(encode_source([cv2.addWeighted(padded, 1 - w, full_width, w, 0) for w in weights]))
    assert boxes[0] == (40, 0, 80, HEIGHT) and set(boxes[62:]) == {(0, 0, WIDTH, HEIGHT)}


def test_subtitles_and_dark_frames_do_not_change_the_box(encode_source):
    frames = [pad_image(image, (160, 200), (0, 40), 0) for image in make_panning_frames(0, 60, 2)]
    for index, frame in enumerate(frames):
        frame *= not 25 <= index < 30
        if index // 10 % 2 and not 25 <= index < 30:
            cv2.putText(frame, f"line {index // 10}", (50, 188), 0, 0.5, (255, 255, 255))
    assert get_only_box(encode_source(frames)) == (0, 40, WIDTH, HEIGHT)


def test_a_large_object_on_a_plain_background_is_not_padding(encode_source):
    frames = np.full((30, HEIGHT, WIDTH, 3), 255, np.uint8)
    for index, frame in enumerate(frames):
        frame[10:110, 10 + 3 * index :][:, :50] = make_panning_frames()[0][:100, :50]
    assert all(box[2] == WIDTH for box in list_boxes(encode_source(frames)))


def test_frames_and_arrays_have_a_content_box_and_photos_do_not(tmp_path):
    frames = [pad_image(image, (160, 284), (0, 82), 0) for image in make_panning_frames(count=3)]
    for index, frame in enumerate(frames):
        Image.fromarray(frame).save(tmp_path / f"{index}.jpg", quality=95)
    for source in find_sources([tmp_path, np.stack(frames)])[0]:
        assert get_only_box(source) == (0, 82, WIDTH, HEIGHT)
        (frame,) = source.iter_content_frames(80 * 60, [2])
        assert (frame.index, frame.size, frame.content_box) == (2, (160, 284), get_only_box(source))
        assert np.abs(frame.pixels - cv2.resize(make_panning_frames()[2], (80, 60)).astype(int)).mean() < 4
    assert get_only_box(find_photos(tmp_path)[0]) == (0, 0, 160, 284)


@pytest.mark.parametrize("mirror", [False, True])
@pytest.mark.parametrize("rotation", [0, 90, 180, -90])
def test_a_box_is_cropped_from_the_upright_frame(make_video, rotation, mirror):
    (source,), _ = find_sources(make_video("a.mp4", 1, pix_fmt="yuv444p", rotation=rotation, mirror=mirror))
    full_frame, crop = next(source.iter_frames()), next(source.iter_frames(content_box=lambda _: (3, 5, 37, 40)))
    assert full_frame.content_box == (0, 0, *source.size) and np.array_equal(crop.pixels, full_frame.pixels[5:45, 3:40])


def test_bars_in_a_stream_without_an_index(tmp_path):
    with av.open(str(tmp_path / "a.ts"), "w") as container:
        stream = container.add_stream("mpeg2video", 25, width=160, height=288)
        for image in make_panning_frames():
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pad_image(image, (160, 288), (0, 84), 0), "rgb24")))
        container.mux(stream.encode())
    assert get_only_box(find_sources(tmp_path)[0][0]) == (0, 84, WIDTH, HEIGHT)
