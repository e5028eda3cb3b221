"""Process-wide settings for the processes that the package starts. The Python API changes none of them."""

import atexit
import gc
import os
import sys

_FULL_COLLECTION_THRESHOLD = 100
"""Generation-1 collections per full one. Each full one traverses PyTorch's objects; by default they total seconds."""
_SWITCH_INTERVAL_SECONDS = 2e-4
"""A thread waits this long for the GIL after every tensor operation while another runs Python. The default is 5 ms."""


def configure_process() -> None:
    """Configure OpenMP, thread switching and the garbage collector. Call it before PyTorch is imported."""
    # Spin-waiting threads make small operations ten times slower once another program occupies a core.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    sys.setswitchinterval(_SWITCH_INTERVAL_SECONDS)
    gc.set_threshold(*gc.get_threshold()[:2], _FULL_COLLECTION_THRESHOLD)
    atexit.register(gc.freeze)  # skips the full collections at exit
