import time

from coseg_torch.web.state import shots
from coseg_torch.web.state.inputs import InputWatcher
from tests.web.fakes import CUT, FRAME_COUNT


def test_scan_resumes_where_it_paused(videos, monkeypatch):
    video, scanner = InputWatcher(videos, False, list).listing.videos["one"], shots.ShotScanner()
    starts, frames = [], video.source.iter_frames
    monkeypatch.setattr(shots, "_IDLE_TIMEOUT", -1)  # as if the page left after every step
    monkeypatch.setattr(
        video.source, "iter_frames", lambda size, indices: starts.append(indices[0]) or frames(size, indices)
    )
    while (cuts := scanner.poll_cuts(video)[0]) is None:
        time.sleep(0.01)
    assert cuts == [CUT] and starts == list(range(FRAME_COUNT))
