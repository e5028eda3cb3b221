"""Runs one search at a time in the background, and keeps the recent ones for the page to poll."""

import threading
import uuid
from collections import OrderedDict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

import numpy as np

from coseg_torch.errors import CosegError, InputError
from coseg_torch.media import Source
from coseg_torch.web.state.inputs import InputListing

if TYPE_CHECKING:
    from coseg_torch.pipeline.search import SearchProgress

HIT_COUNT = 60
_RETAINED_SEARCH_COUNT = 16  # for other tabs, which still show an earlier search


class Searcher(Protocol):
    """The interface of `pipeline.search.Searcher`, and `close`."""

    def search_text(self, text: str, top: int) -> Iterator["SearchProgress"]: ...
    def search_mask(
        self, source: Source, frame_index: int, mask: np.ndarray, top: int
    ) -> Iterator["SearchProgress"]: ...
    def close(self) -> None: ...


SearchFunction = Callable[[Searcher], Iterator["SearchProgress"]]


@dataclass(eq=False)
class Search:
    listing: InputListing
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    progress: "SearchProgress | None" = None
    state: str = "running"  # or "done", "stopped" or "failed"
    error: str | None = None


class SearchWorker:
    """A new search stops the previous one at its next report. The frames indexed until then are kept."""

    def __init__(self, create_searcher: Callable[[list[Source]], Searcher]) -> None:
        self._create_searcher = create_searcher
        self._executor, self._lock = ThreadPoolExecutor(1, "coseg-search"), threading.Lock()
        self._searches: OrderedDict[str, Search] = OrderedDict()
        self._searcher: tuple[InputListing, Searcher] | None = None

    def start_search(self, listing: InputListing, function: SearchFunction) -> Search:
        with self._lock:
            self.stop_search()
            search = Search(listing)
            self._searches[search.id] = search
            if len(self._searches) > _RETAINED_SEARCH_COUNT:
                self._searches.popitem(last=False)
            self._executor.submit(self._execute_search, search, function)
            return search

    def get_search(self, search_id: str) -> Search:
        if search := self._searches.get(search_id):
            return search
        raise InputError("this search has expired; search again")

    def stop_search(self) -> None:
        for search in list(self._searches.values()):
            if search.state == "running":
                search.state = "stopped"

    def close(self) -> None:
        self.stop_search()
        self._executor.shutdown(wait=False, cancel_futures=True)
        if self._searcher:
            self._searcher[1].close()

    def _execute_search(self, search: Search, function: SearchFunction) -> None:
        if search.state != "running":
            return
        try:
            for progress in function(self._get_searcher(search.listing)):
                search.progress = progress
                if search.state != "running":
                    return
            search.state = "done"
        except (CosegError, OSError) as error:
            search.state, search.error = "failed", str(error)
        except Exception as error:
            search.state, search.error = "failed", repr(error)
            raise

    def _get_searcher(self, listing: InputListing) -> Searcher:
        if self._searcher is None or self._searcher[0] is not listing:
            if self._searcher:
                self._searcher[1].close()
            self._searcher = listing, self._create_searcher(listing.sources)
        return self._searcher[1]
