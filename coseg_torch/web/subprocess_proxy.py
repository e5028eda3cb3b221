"""Hosts an object in a child process, and forwards method calls to it.

The networks run there, so that they neither hold the server's GIL nor depend on how the calling script has configured
PyTorch's threads.
"""

import io
import itertools
import multiprocessing
import os
import pickle
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from types import FunctionType, GeneratorType
from typing import Any
from weakref import WeakKeyDictionary

from coseg_torch.errors import CosegError
from coseg_torch.media import Source
from coseg_torch.web.subprocess_task import initialize_child, spawn_process

_GENERATOR_NICENESS = 10  # so that a click takes precedence over indexing and propagation
_Callbacks = dict[int, FunctionType]  # by `id`


@dataclass(frozen=True)
class _Child:
    process: BaseProcess
    call_pipe: Connection
    generator_pipe: Connection
    source_ids: WeakKeyDictionary[Source, int] = field(default_factory=WeakKeyDictionary)


class SubprocessProxy:
    """`proxy.name(*arguments)` calls that method of `factory()` in the child, which starts at the first call.

    Generators are advanced from the parent, one item per request, on a second thread of the child with a low priority.
    A function among the arguments stays in the parent, and is called back. A `Source` is sent once, so it keeps its
    identity in the child. A child that crashed is restarted at the next call.
    """

    def __init__(self, factory: Callable[[], object]) -> None:
        self._factory, self._ids = factory, itertools.count()
        self._call_lock, self._generator_lock = threading.Lock(), threading.Lock()
        self._child: _Child | None = None
        self._abandoned_ids: list[int] = []  # of generators, which the child drops at the next request for an item
        self._is_closed = False

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return partial(self._call_method, name)

    def close(self) -> None:
        self._is_closed = True
        if child := self._child:
            child.process.kill()

    def _call_method(self, name: str, *arguments: object) -> Any:
        call_id, callbacks = next(self._ids), {id(item): item for item in arguments if isinstance(item, FunctionType)}
        with self._call_lock:
            if self._child is None or not self._child.process.is_alive():
                self._start_child()
            if (child := self._child) is None or self._is_closed:
                self.close()
                raise CosegError("the server is shutting down")
            request = self._serialize_request(child, (call_id, name, arguments), callbacks)
            is_generator, value = _send_request(child, child.call_pipe, request, callbacks)
        return self._iter_items(child, call_id, callbacks) if is_generator else value

    def _start_child(self) -> None:
        if not self._is_closed:
            generator_pipe, child_pipe = multiprocessing.Pipe()
            with child_pipe:
                self._child = _Child(*spawn_process(_run_child, self._factory, child_pipe), generator_pipe)

    def _iter_items(self, child: _Child, call_id: int, callbacks: _Callbacks) -> Iterator[Any]:
        try:
            while True:
                with self._generator_lock:
                    abandoned_ids = [self._abandoned_ids.pop() for _ in range(len(self._abandoned_ids))]
                    items = _send_request(
                        child, child.generator_pipe, pickle.dumps((call_id, abandoned_ids)), callbacks
                    )
                if not items:
                    return
                yield items[0]
        finally:
            self._abandoned_ids.append(call_id)

    def _serialize_request(self, child: _Child, request: object, callbacks: _Callbacks) -> bytes:
        ids = self._ids

        class RequestPickler(pickle.Pickler):
            def persistent_id(self, item: Any) -> object:
                if not isinstance(item, Source):
                    return ("callback", id(item), None) if id(item) in callbacks else None
                data = None if item in child.source_ids else pickle.dumps(item)
                return "source", child.source_ids.setdefault(item, next(ids)), data

        buffer = io.BytesIO()
        RequestPickler(buffer).dump(request)
        return buffer.getvalue()


def _send_request(child: _Child, pipe: Connection, request: bytes, callbacks: _Callbacks) -> Any:
    try:
        pipe.send_bytes(request)
        while (response := pipe.recv())[0] == "callback":
            pipe.send(_capture_result(callbacks[response[1]], *response[2]))
    except (EOFError, OSError) as error:
        child.process.join()
        raise CosegError(f"the model process exited with status {child.process.exitcode}; try again") from error
    return _unwrap_result(response)


def _capture_result(function: Callable[..., object], *arguments: object) -> tuple[str, Any]:
    try:
        return "value", function(*arguments)
    except (CosegError, OSError) as error:
        return "error", str(error)
    except Exception as error:
        traceback.print_exc()
        return "error", f"{error!r}; the terminal has the details"


def _unwrap_result(response: tuple[str, Any]) -> Any:
    if response[0] == "error":
        raise CosegError(response[1])
    return response[1]


def _run_child(factory: Callable[[], object], generator_pipe: Connection, call_pipe: Connection) -> None:
    initialize_child()
    get_target, current = cache(factory), threading.local()
    sources, generators = dict[int, Source](), dict[int, Iterator[object]]()

    def call_parent(callback_id: int, *arguments: object) -> Any:
        current.pipe.send(("callback", callback_id, arguments))
        return _unwrap_result(current.pipe.recv())

    class RequestUnpickler(pickle.Unpickler):
        def persistent_load(self, reference: Any) -> object:
            kind, key, data = reference
            if data:
                sources[key] = pickle.loads(data)
            return partial(call_parent, key) if kind == "callback" else sources[key]

    def execute_call(call_id: int, name: str, arguments: tuple[object, ...]) -> tuple[bool, object]:
        if isinstance(value := getattr(get_target(), name)(*arguments), GeneratorType):
            generators[call_id] = value
            return True, None
        return False, value

    def advance_generator(call_id: int, abandoned_ids: list[int]) -> list[object]:
        for abandoned_id in abandoned_ids:
            generators.pop(abandoned_id, None)
        return list(itertools.islice(generators[call_id], 1))

    def serve_requests(pipe: Connection, execute: Callable[..., object], niceness: int = 0) -> None:
        current.pipe = pipe
        if niceness and hasattr(os, "nice"):
            os.nice(niceness)  # on Linux, of this thread and those that it starts
        with suppress(EOFError, ConnectionError):  # the server has exited
            while True:
                pipe.send(_capture_result(execute, *RequestUnpickler(io.BytesIO(pipe.recv_bytes())).load()))

    arguments = generator_pipe, advance_generator, _GENERATOR_NICENESS
    threading.Thread(target=serve_requests, args=arguments, daemon=True).start()
    serve_requests(call_pipe, execute_call)
