"""The page's latencies, measured in Chromium against `coseg review`. Needs the dev extra."""

import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median

import typer
from playwright.sync_api import Page, expect, sync_playwright

from benchmarks.common import create_temporary_directory, print_table
from coseg_torch.annotations import partition_label_file, write_labels
from coseg_torch.media import find_sources

TIMEOUT = 3_600_000  # milliseconds


@contextmanager
def open_review_page(*arguments: object) -> Iterator[Page]:
    command = [sys.executable, "-m", "coseg_torch", "review", "--no-browser", *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server, sync_playwright() as driver:
        try:
            assert server.stdout
            page = driver.chromium.launch(executable_path=shutil.which("chromium")).new_page()
            page.set_default_timeout(TIMEOUT)
            page.goto(next(word for word in server.stdout.readline().split() if word.startswith("http")))
            yield page
        finally:
            server.send_signal(signal.SIGINT)


def time_action(page: Page, action: Callable[[], object], done: str) -> float:
    """From an action until the JavaScript expression `done` holds. An error on the page ends the benchmark."""
    start = time.perf_counter()
    action()
    failed = "document.querySelector('#errors > *, #message.error')"
    page.wait_for_function(f"() => {failed} || ({done})", polling=20)
    if error := page.evaluate(f"{failed}?.textContent"):
        sys.exit(error)
    return time.perf_counter() - start


def open_video(page: Page, index: int, prepare: bool = True) -> None:
    """Open a video at its middle frame. With `prepare`, wait until that is ready for a click."""
    row = page.locator("#rows button").nth(index)
    row.click()
    expect(page.locator("#name")).to_have_text(row.locator("span").inner_text(), timeout=TIMEOUT)
    page.wait_for_selector("#position:not(:empty)")
    middle = int(page.get_attribute("#scrubber", "max") or 0) // 2
    page.locator("#scrubber").fill(str(middle))
    page.wait_for_selector(f"#viewport[data-frame='{middle}']")
    if prepare:
        page.wait_for_selector("#viewport[data-prepared=true]")


def time_edit(page: Page, action: Callable[[], object], is_done: str = "true") -> float:
    """From an edit until the viewer shows the new masks and `is_done` holds. `view` is the viewer's data set."""
    revision = page.get_attribute("#viewport", "data-revision")
    condition = f"view.revision !== '{revision}' && view.pending === 'false' && {is_done}"
    return time_action(page, action, f"(view => {condition})(document.querySelector('#viewport').dataset)")


def time_click(page: Page, x: float = 0.5, y: float = 0.5, is_done: str = "true", negative: bool = False) -> float:
    """A click at `x` and `y`, as fractions of the frame's size."""
    box = page.locator("#viewport").bounding_box()
    assert box
    position = box["x"] + x * box["width"], box["y"] + y * box["height"]
    return time_edit(page, lambda: page.mouse.click(*position, button="right" if negative else "left"), is_done)


def time_run(page: Page) -> float:
    starting = time_action(page, lambda: page.click("#run"), "document.querySelector('#run:disabled')")
    running = time_action(page, lambda: None, "document.querySelector('#run:enabled')")
    if page.locator("#match.yes").is_hidden():
        sys.exit(page.inner_text("#message"))
    return starting + running


def time_fix(page: Page, index: int) -> float:
    """From a click on another object, which changes the mask, until every frame of the shot is updated."""
    open_video(page, index)
    return time_click(page, 0.15, 0.75, "view.propagating === 'false'")


def measure_latencies(page: Page, video_count: int, repeats: int, has_labels: bool) -> Iterator[tuple[object, ...]]:
    def format_row(name: str, times: list[float]) -> tuple[object, ...]:
        return name, len(times), f"{median(times):.2f}", f"{max(times):.2f}"

    open_video(page, 0, prepare=False)
    yield format_row("first click to its mask, with loading the networks", [time_click(page)])
    prepared, refining, arriving = [], [], []
    for index in range(1, 1 + repeats):
        open_video(page, index)
        prepared.append(time_click(page))
        refining.append(time_click(page, 0.6, 0.7, negative=True))
        open_video(page, index + repeats, prepare=False)
        arriving.append(time_click(page))
    yield format_row("click to its mask, frame prepared", prepared)
    yield format_row("further, negative click", refining)
    yield format_row("click on arriving at a frame", arriving)
    for _ in range(1 + 3 * repeats if has_labels else 0):  # those clicks were on arbitrary objects
        page.click("#undo")
    yield format_row(f"first run on {video_count} videos", [time_run(page)])
    yield format_row("fix to its whole shot", [time_fix(page, video_count - 1 - index) for index in range(repeats)])
    yield format_row(f"next run on {video_count} videos", [time_run(page)])


def main(
    inputs: list[Path], labels: Path | None = None, videos: int = 30, repeats: int = 3, preset: str = "default"
) -> None:
    """Takes the first VIDEOS videos of INPUTS. Without LABELS, the runs learn from the clicks that were timed."""
    sources = find_sources(inputs)[0][:videos]
    if len(sources) <= 2 * repeats:
        sys.exit(f"{repeats} repeats need {2 * repeats + 1} videos")
    with create_temporary_directory() as out:
        if labels:
            write_labels(out / "labels.csv", partition_label_file(sources, [], labels)[0])
        with open_review_page(*(source.path for source in sources), "--out", out, "--preset", preset) as page:
            rows = measure_latencies(page, len(sources), repeats, bool(labels))
            print_table(["wait", "times", "median s", "longest s"], rows)


if __name__ == "__main__":
    typer.run(main)
