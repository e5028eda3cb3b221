"""Executes one long task at a time, a run or an export, and reports its status."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from coseg_torch.errors import CosegError, InputError
from coseg_torch.pipeline.progress import ProgressCallback
from coseg_torch.web.progress import ProgressEstimator
from coseg_torch.web.subprocess_task import SubprocessTask, TaskFunction


class _CancelledError(Exception):
    pass


@dataclass(frozen=True)
class _FinalStatus:
    state: str = "idle"  # or "done", "cancelled" or "failed"
    message: str = ""


class TaskRunner:
    """`prepare` is called in each run's process before the run, and `on_finished` here before its end is reported."""

    def __init__(self, prepare: Callable[[], None], on_finished: Callable[[], None]) -> None:
        self._prepare, self._on_finished = prepare, on_finished
        self._lock = threading.RLock()
        self._thread: threading.Thread | None = None
        self._subprocess: SubprocessTask | None = None  # running, or idle until the next run
        self._estimator, self._previous_durations = ProgressEstimator(0, {}), dict[str, float]()
        self._final_status, self._cancelled, self._closed = _FinalStatus(), False, False

    @property
    def is_running(self) -> bool:
        return bool(self._thread and self._thread.is_alive())

    def get_status(self) -> dict[str, Any]:
        if not self.is_running:
            return vars(self._final_status)
        estimator = self._estimator
        remaining = estimator.get_remaining_seconds(time.monotonic())
        return {"state": "running", "stage": estimator.stage, "fraction": estimator.fraction, "remaining": remaining}

    def prestart_process(self) -> None:
        """Start the next run's process, so that its imports are done when the run starts."""
        with self._lock:
            if not self._subprocess and not self._closed:
                self._subprocess = SubprocessTask(self._prepare)

    def start_run(self, call: TaskFunction) -> None:
        def execute_run() -> _FinalStatus:
            state, cause = subprocess.execute_call(call, self._record_progress)
            with self._lock:
                self._subprocess = None if self._subprocess is subprocess else self._subprocess
            self._on_finished()
            if state == "done":
                self._previous_durations = self._estimator.durations
            messages = {"cancelled": "Cancelled; the next run reuses the work.", "failed": f"The run failed: {cause}"}
            return _FinalStatus(state, messages.get(state, ""))

        with self._lock:
            subprocess = self._subprocess = self._subprocess or SubprocessTask(self._prepare)
            self._start_thread(execute_run)

    def start_export(self, write: Callable[[ProgressCallback], str]) -> None:
        """`write` returns the message to show when it is done."""

        def report_progress(stage: str, done: int, total: int) -> None:
            if self._cancelled:
                raise _CancelledError
            self._record_progress(stage, done, total)

        def execute_export() -> _FinalStatus:
            try:
                with suppress(_CancelledError):
                    return _FinalStatus("done", write(report_progress))
            except (CosegError, OSError) as error:
                return _FinalStatus("failed", f"The export failed: {error}")
            return _FinalStatus("cancelled", "The export was cancelled.")

        self._start_thread(execute_export)

    def cancel_task(self) -> None:
        with self._lock:
            self._cancelled, thread = True, self._thread
            subprocess, self._subprocess = self._subprocess, None
        if subprocess:
            subprocess.kill_process()
        if thread:
            thread.join()

    def close(self) -> None:
        self._closed = True
        self.cancel_task()

    def clear_status(self) -> None:
        """Discard the last task's message, once it is dismissed or the labels or inputs change."""
        if not self.is_running:
            self._final_status = _FinalStatus()

    def _start_thread(self, execute: Callable[[], _FinalStatus]) -> None:
        def record_status() -> None:
            self._final_status = execute()

        with self._lock:
            if self.is_running:
                raise InputError("a run or an export is already in progress")
            self._estimator, self._cancelled = ProgressEstimator(time.monotonic(), self._previous_durations), False
            self._final_status = _FinalStatus("failed", "The task stopped unexpectedly; the terminal has the details.")
            self._thread = threading.Thread(target=record_status, name="coseg-task", daemon=True)
            self._thread.start()

    def _record_progress(self, stage: str, done: int, total: int) -> None:
        if total:
            self._estimator.record_progress(stage, done, total, time.monotonic())
