import os
import signal
import subprocess
import sys
import time

import pytest

pytest.importorskip("distributed", reason="needs the cluster extra")
psutil = pytest.importorskip("psutil", reason="needs the dev extra")

PROGRAM = """
import sys, time, types, torch
from pathlib import Path
from coseg_torch.pipeline.executor import start_executor
from coseg_torch.settings import Resources

def block_forever(context, advance, paths):
    Path(paths[0]).touch()
    time.sleep(600)

try:
    with start_executor(types.SimpleNamespace(device=torch.device("cpu")), Resources(workers=1)) as executor:
        executor.map_tasks(block_forever, [sys.argv[1]] * 3, lambda done: None)
except KeyboardInterrupt:
    sys.exit(130)
"""


@pytest.mark.skipif(os.name == "nt", reason="needs process groups")
@pytest.mark.parametrize("phase", ["starting", "working"])
def test_sigint_to_the_process_group_stops_workers_silently(tmp_path, phase):
    busy = tmp_path / "busy"
    with psutil.Popen(
        [sys.executable, "-c", PROGRAM, busy],
        stderr=subprocess.PIPE,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a shell's background jobs ignore it
    ) as run:
        while run.poll() is None and not (busy.exists() if phase == "working" else len(run.children()) > 1):
            time.sleep(0.02)
        children = run.children()
        os.killpg(run.pid, signal.SIGINT)
        assert (run.communicate(timeout=120)[1].decode(), run.returncode) == ("", 130)
    assert all(child.status() == psutil.STATUS_ZOMBIE for child in psutil.wait_procs(children, timeout=1)[1])
