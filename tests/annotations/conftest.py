import numpy as np
import pytest
from PIL import Image

from coseg_torch.annotations import resolve_labels
from coseg_torch.media import find_sources


@pytest.fixture
def sources():
    """Two videos of 100 frames, 64×48."""
    return find_sources(dict.fromkeys(("clip", "day/other"), np.zeros((100, 48, 64, 3), np.uint8)))[0]


@pytest.fixture
def instance_mask():
    """48×64 uint8 with two instances, 1 and 2."""
    values = np.zeros((48, 64), np.uint8)
    values[5:20, 5:25], values[25:40, 30:60] = 1, 2
    return values


@pytest.fixture
def save_file(tmp_path):
    def write_file(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, np.ndarray):
            Image.fromarray(content).save(path)
        else:
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write_file


@pytest.fixture
def describe_labels():
    """Convert labels to tuples: video, first and last frame, present, category, and prompt or mask area."""

    def describe_label(label):
        prompt = label.box or label.click if label.mask is None else int((label.read_mask() > 0).sum())
        return label.video, label.frames[0], label.frames[-1], label.present, label.category, prompt

    return lambda labels: list(map(describe_label, labels))


@pytest.fixture
def read_table(sources, save_file, describe_labels):
    def read_rows(rows, header="video,frame,present,category,x,y,width,height,mask"):
        return describe_labels(resolve_labels(sources, [], save_file("labels.csv", f"{header}\n{rows}\n")))

    return read_rows
