import pytest

import coseg_torch
from coseg_torch.demo import GREEN, Actor, Shot, make_linear_trajectory, render_video

FAST_OPTIONS = {"preset": "paper", "flow": "dis", "superpixel_count": 500, "device": "cpu", "progress": False}


@pytest.fixture(scope="session")
def run_discover(demo_directory):
    """`discover` on the demo videos, with options that need no weights unless overridden."""

    def run_with_defaults(inputs=None, labels=demo_directory / "labels.csv", **options):
        return coseg_torch.discover(
            demo_directory / "videos" if inputs is None else inputs, labels, **FAST_OPTIONS | options
        )

    return run_with_defaults


@pytest.fixture(scope="session")
def baseline(run_discover):
    return run_discover()


@pytest.fixture(scope="session")
def serialize_result():
    """Convert a result to a comparable list of rows and mask files."""
    return lambda result: [(r.video, r.frame, r.probability, r.mask_path.read_bytes()) for r in result]


@pytest.fixture(scope="session")
def fish_video():
    """Twelve frames of a fish alone."""
    return render_video([Shot([Actor("fish", make_linear_trajectory(0.6, 0.44, 0.4, 0.52), -0.44)], GREEN, pan=-1)])
