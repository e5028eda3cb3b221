from types import SimpleNamespace

import numpy as np
import pytest

from coseg_torch.pipeline.windows import MAX_WINDOW_FRAMES, decode_window, number_spans, split_into_windows

FRAME_COUNT = 900


class FakeVideo:
    """Every third shot is letterboxed."""

    def __init__(self, readable_count=np.inf):
        self.readable_count, self.source = readable_count, SimpleNamespace(path="clip.mp4")

    def get_content_box(self, index, position):
        return (0, 8, 64, 32) if index.shot_ids[position] % 3 == 0 else (0, 0, 64, 48)

    def iter_frames(self, context, index, frame_indices):
        return (SimpleNamespace(index=one) for one in frame_indices if one < self.readable_count)


def make_index(shot_ids):
    frame_sizes = np.tile([64, 48], (len(shot_ids), 1))
    return SimpleNamespace(shot_ids=shot_ids, frame_sizes=frame_sizes, frame_indices=2 * np.arange(len(shot_ids)))


@pytest.mark.parametrize("seed", range(10))
def test_windows_write_each_present_frame_once(seed):
    rng, video = np.random.default_rng(seed), FakeVideo()
    index = make_index((rng.random(FRAME_COUNT) < 0.01).cumsum())
    is_present = (rng.random((2, FRAME_COUNT)) < 0.01).cumsum(1) % 2 == 0
    windows, expected = split_into_windows(video, index, 0.1 + 0.8 * is_present), np.flatnonzero(is_present.any(0))
    assert [p for window in windows for p in window.positions if p in window.output_range] == expected.tolist()
    for window in windows:
        frames = decode_window(None, video, index, window)
        assert [frame.index for frame in frames] == [2 * position for position in window.positions]
        assert len(frames) <= MAX_WINDOW_FRAMES
        assert len({video.get_content_box(index, position) for position in window.positions}) == 1


def test_windows_of_one_shot_overlap():
    frame_count = MAX_WINDOW_FRAMES + 1
    first, second = split_into_windows(FakeVideo(), make_index(np.zeros(frame_count, int)), np.ones((1, frame_count)))
    assert second.positions[0] < first.output_range.stop == second.output_range.start <= first.positions[-1]


def test_absent_video_has_no_window():
    assert split_into_windows(FakeVideo(), make_index(np.zeros(9, int)), np.zeros((2, 9))) == []


def test_gap_cut_or_resize_starts_a_span():
    index = make_index(np.array([0, 0, 0, 0, 1, 1, 1, 1]))
    index.frame_sizes[7] = 32, 24
    assert number_spans(index, [0, 1, 3, 4, 5, 6, 7]).tolist() == [0, 0, 1, 2, 2, 2, 3]


def test_missing_frames_raise_an_error_that_names_the_file():
    video, index = FakeVideo(readable_count=6), make_index(np.zeros(9, int))
    with pytest.raises(OSError, match=r"clip\.mp4: indexed frames can no longer be read"):
        decode_window(None, video, index, *split_into_windows(video, index, np.ones((1, 9))))
