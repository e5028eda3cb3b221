import subprocess
import sys

import pytest

PROGRAM = """
import atexit, signal, sys, time
from coseg_torch.cli.interrupt import handle_interrupts

def send_interrupt():
    signal.raise_signal(signal.SIGINT)

class Finalizer:
    def __del__(self):
        send_interrupt()

def interrupt_twice():
    try:
        send_interrupt()
    finally:
        send_interrupt()
        print("cleaned up")

def convert_interrupt():
    try:
        send_interrupt()
    except KeyboardInterrupt:
        raise RuntimeError("generator already executing")

with handle_interrupts():
    {}
"""


@pytest.mark.parametrize(
    ("statement", "expected_output"),
    [
        ("send_interrupt()", ""),
        ("interrupt_twice()", "cleaned up\n"),
        ("convert_interrupt()", ""),
        ("Finalizer(); time.sleep(30)", ""),
        ("sys.path.insert(0, sys.argv[1]); import slow; time.sleep(30)", "imported\n"),
        ("atexit.register(send_interrupt)", ""),
    ],
)
def test_sigint_exits_with_130_and_no_traceback(statement, expected_output, tmp_path):
    (tmp_path / "slow.py").write_text("import signal\nsignal.raise_signal(signal.SIGINT)\nprint('imported')")
    prelude = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"  # a background job ignores it
    process = subprocess.run(
        [sys.executable, "-c", prelude + PROGRAM.format(statement), tmp_path],
        capture_output=True,
        text=True,
        timeout=20,
    )
    assert (process.returncode, process.stdout, process.stderr) == (130, expected_output, "")
