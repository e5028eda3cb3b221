"""Runs one call in a child process, so that it can be cancelled and its memory is released."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess

from coseg_torch.errors import CosegError
from coseg_torch.pipeline.progress import ProgressCallback
from coseg_torch.utils.process import configure_process

_SPAWN_LOCK = threading.Lock()

TaskFunction = Callable[..., object]
"""A picklable function that takes a `progress` keyword."""


class SubprocessTask:
    """The child starts at once and calls `prepare`, so that slow imports finish before the call arrives."""

    def __init__(self, prepare: Callable[[], None] | None = None) -> None:
        self._process, self._pipe = spawn_process(_run_child, prepare)
        self._cancelled = False

    def execute_call(self, call: TaskFunction, progress: ProgressCallback) -> tuple[str, str]:
        """Run `call` in the child. Return "done", "cancelled" or "failed", and the error message of a failure."""
        status = None
        with self._pipe, suppress(EOFError, OSError):
            self._pipe.send(call)
            while status is None:
                kind, *content = self._pipe.recv()
                if kind == "progress":
                    progress(*content)
                else:
                    status = kind, content[0]
        self._process.join()
        crash_message = f"the process exited with status {self._process.exitcode}, and may have run out of memory"
        return status or (("cancelled", "") if self._cancelled else ("failed", crash_message))

    def kill_process(self) -> None:
        """Kill the child and its workers. The output directory stays consistent, and the next run resumes."""
        self._cancelled = True
        self._process.kill()
        if hasattr(os, "killpg") and self._process.pid:
            with suppress(ProcessLookupError, PermissionError):  # its process group does not exist
                os.killpg(self._process.pid, signal.SIGKILL)


def spawn_process(target: Callable[..., None], *arguments: object) -> tuple[BaseProcess, Connection]:
    """Start `target(*arguments, pipe)` in a new interpreter. Return the process and the other end of the pipe.

    The child imports the user's script first, which may import torch, so its environment is set here.
    """
    context = multiprocessing.get_context("spawn")
    pipe, child_pipe = context.Pipe()
    process = context.Process(target=target, args=(*arguments, child_pipe), name="coseg-review")
    with _SPAWN_LOCK, child_pipe:
        is_set = "OMP_WAIT_POLICY" in os.environ
        os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # see configure_process
        try:
            process.start()
        finally:
            if not is_set:
                del os.environ["OMP_WAIT_POLICY"]
    return process, pipe


def initialize_child() -> None:
    """Leave the terminal's process group, so that Ctrl-C reaches only the server, and exit when the server does."""
    if hasattr(os, "setpgid"):
        os.setpgid(0, 0)  # a new session would get its own scheduler group, where niceness has no effect
    configure_process()
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _run_child(prepare: Callable[[], None] | None, pipe: Connection) -> None:
    initialize_child()
    send_lock = threading.Lock()

    def send_progress(stage: str, done: int, total: int) -> None:
        with send_lock:
            pipe.send(("progress", stage, int(done), int(total)))

    try:
        if prepare:
            prepare()
        call: TaskFunction | None = None
        with suppress(EOFError):  # the server exited before it sent a call
            call = pipe.recv()
        if call is None:
            return
        call(progress=send_progress)
    except (CosegError, OSError) as error:
        pipe.send(("failed", str(error)))
    except Exception as error:
        pipe.send(("failed", f"{error!r}; the terminal has the details"))
        raise
    else:
        pipe.send(("done", ""))


def _exit_with_parent() -> None:
    """A run that outlived a killed server would lock the output directory and could not be cancelled."""
    if parent := multiprocessing.parent_process():
        parent.join()
        if hasattr(os, "killpg"):
            os.killpg(os.getpid(), signal.SIGKILL)
        os._exit(1)
