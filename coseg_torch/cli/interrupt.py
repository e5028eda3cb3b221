"""SIGINT handling: Ctrl-C exits with status 130 and no traceback, at any point in the command."""

import _thread
import os
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

INTERRUPTED_EXIT_STATUS = 130
_CLEANUP_TIMEOUT = 3.0
"""Seconds of cleanup during which a repeated Ctrl-C is ignored. After them, it terminates the process immediately."""
_RETRY_DELAY = 0.05
"""Seconds after which a deferred interrupt is sent again."""


class _InterruptHandler:
    def __init__(self) -> None:
        self.first_signal_time: float | None = None
        self._raised, self._main_thread_id = False, _thread.get_ident()

    def handle_signal(self, _signal_number: int, frame: FrameType | None) -> None:
        """Raise KeyboardInterrupt once, and never during an import: a half-loaded extension can abort the process."""
        self.first_signal_time = self.first_signal_time or time.monotonic()
        if time.monotonic() - self.first_signal_time > _CLEANUP_TIMEOUT:
            os._exit(INTERRUPTED_EXIT_STATUS)
        if not self._raised and _is_importing(frame):
            _thread.start_new_thread(_resend_interrupt, (self._main_thread_id,))
        elif not self._raised:
            self._raised = True
            raise KeyboardInterrupt

    def handle_unraisable(self, args: "sys.UnraisableHookArgs") -> None:
        """Resend an interrupt that a finalizer swallowed. After an interrupt, suppress other errors in finalizers."""
        if isinstance(args.exc_value, KeyboardInterrupt):
            self._raised = False
            _thread.start_new_thread(_resend_interrupt, (self._main_thread_id,))
        elif not self.first_signal_time:
            sys.__unraisablehook__(args)


def _resend_interrupt(thread_id: int) -> None:
    """Run this in a `_thread` thread, because `threading` takes locks that the interrupted code may hold."""
    time.sleep(_RETRY_DELAY)
    if sys.platform == "win32":
        signal.raise_signal(signal.SIGINT)
    else:
        signal.pthread_kill(thread_id, signal.SIGINT)


def _is_importing(frame: FrameType | None) -> bool:
    while frame and not frame.f_code.co_filename.startswith("<frozen importlib"):
        frame = frame.f_back
    return frame is not None


@contextmanager
def handle_interrupts() -> Iterator[None]:
    """Wrap a whole program. After the context exits, Ctrl-C terminates the process immediately."""
    if signal.getsignal(signal.SIGINT) is not signal.default_int_handler:  # ignored, as in a background job
        yield
        return
    handler = _InterruptHandler()
    signal.signal(signal.SIGINT, handler.handle_signal)
    sys.unraisablehook = handler.handle_unraisable
    try:
        yield
    except BaseException as error:  # interrupted code may raise any exception
        if handler.first_signal_time and not (isinstance(error, SystemExit) and not error.code):
            sys.exit(INTERRUPTED_EXIT_STATUS)
        raise
    finally:
        signal.signal(signal.SIGINT, lambda *_: os._exit(INTERRUPTED_EXIT_STATUS))
