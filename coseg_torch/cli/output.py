"""Console output. File names are always plain text, never Rich markup or terminal control codes."""

import shlex
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

if TYPE_CHECKING:
    from coseg_torch.media import SkippedFile
    from coseg_torch.results import Question, Result, Score, Scores
    from coseg_torch.results.search_results import SearchResult

_MAX_LISTED = 8
"""The maximum number of videos or questions that are printed one per line."""


def _escape_control_characters(text: str) -> str:
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def print_line(text: str, error: bool = False) -> None:
    """Print `text` as one line, to stderr if `error` is true."""
    print(_escape_control_characters(text), file=sys.stderr if error else sys.stdout)


def print_summary(result: "Result", add_command: str | None = None) -> None:
    """Print a run's detections and questions. Exit with status 3 if it skipped or truncated an input.

    Args:
        result: The run's result.
        add_command: The command that repeats the run with `--add`. Hints append their labels to it.
    """
    print_line(result.info.summary)
    if add_command and (backup := result.info.settings.get("label_backup")):
        print_line(f"  To use those as well: {add_command} --labels {shlex.quote(str(result.directory / backup))}")
    for category, counts in _count_present_frames(result).items():
        for line in _format_category_summary(result, category, counts):
            print_line(line)
    for question in result.info.questions[:_MAX_LISTED]:
        print_line(question.text)
        if add_command:
            print_line(
                "  This clicks on the current choice. To choose another thing, change the last two numbers (X,Y):"
            )
            print_line(f"  {add_command} {_format_click_option(result, question)}")
    print_line(f"Report: {result.directory / 'report.html'}")
    _report_skipped_files(result.info.skipped)


def print_search_result(result: "SearchResult") -> None:
    """Print the best hits of each query. Exit with status 3 if the search skipped or truncated an input."""
    for query, hits in result.hits.items():
        print_line(f"{query}: {len(hits)} shot{'s' * (len(hits) > 1)}" if hits else f'Nothing matches "{query}".')
        rows = [(f"{hit.video}:{hit.frame}", hit) for hit in hits[:_MAX_LISTED]]
        width = max((len(location) for location, _ in rows), default=0)
        for location, hit in rows:
            print_line(f"  {hit.rank}. {location:{width}}  score {hit.score:.2f}")
    if result.directory:
        print_line(f"Thumbnails: {result.directory / 'search.html'}")
    _report_skipped_files(result.skipped)


def _report_skipped_files(skipped: "Sequence[SkippedFile]") -> None:
    for problem in skipped:
        print_line(f"Skipped or cut short: {problem}", error=True)
    if skipped:
        raise typer.Exit(3)


def _count_present_frames(result: "Result") -> dict[str, Counter[str]]:
    """Count the frames that contain each category, by video."""
    if len(result.categories) == 1:
        return {result.categories[0]: Counter({name: video.present_frames for name, video in result.videos.items()})}
    counts = {category: Counter[str]() for category in result.categories}
    for record in result:
        for category in {item.category for item in record.objects}:
            counts[category][record.video] += 1
    return counts


def _format_category_summary(result: "Result", category: str, counts: Counter[str]) -> Iterator[str]:
    """Yield a category's total, then its count in each video, or a tally if there are too many videos to list."""
    videos, subject = result.videos, "it" if result.categories == ["object"] else category
    yield f"Found {subject} in {counts.total()} of {len(result)} {'photos' if result.photos else 'frames'}."
    if 1 < len(videos) <= _MAX_LISTED:
        width, digits = max(map(len, videos)), len(str(max(map(len, videos.values()))))
        yield from (f"  {name:{width}}  {counts[name]:{digits}} of {len(video)}" for name, video in videos.items())
    elif len(videos) > _MAX_LISTED:
        full_count = sum(counts[name] == len(video) for name, video in videos.items())
        absent_count = sum(not counts[name] for name in videos)
        partial_count = len(videos) - full_count - absent_count
        tally = f"{full_count} show it throughout, {partial_count} in part and {absent_count} not at all"
        yield f"  Of {len(videos)} videos, {tally}."


def _format_click_option(result: "Result", question: "Question") -> str:
    """Return a `--click` on the innermost pixel of the category's mask in the question's frame."""
    import cv2
    import numpy as np

    video, x, y = result.videos.get(question.video), 0, 0
    record = video.at(question.frame) if video else None
    if record:
        mask = np.pad(record.mask_of(question.category), 1).view(np.uint8)
        x, y = cv2.minMaxLoc(cv2.distanceTransform(mask, cv2.DIST_L2, 3)[1:-1, 1:-1])[3]
    photo = video.photos.get(record.stem) if video and record else None
    category = "" if result.categories == ["object"] else f"{question.category}="
    return "--click " + shlex.quote(f"{category}{question.video}:{photo.name if photo else question.frame}:{x},{y}")


def _format_score_row(score: "Score") -> list[str]:
    metrics = ["-" if value is None else f"{value:.3f}" for value in (score.j, score.f)]
    return [
        str(score.frames),
        *metrics,
        f"{score.pixel_error:.0f}",
        f"{score.accuracy:.2%}",
        str(score.missed),
        str(score.false),
    ]


def print_scores(scores: "Scores") -> None:
    """Print a table with one row per video and one for the total."""
    table = Table(box=None, pad_edge=False)
    table.add_column("video", overflow="fold")
    for title in ("frames", "J", "F", "pixel error", "accuracy", "missed", "false"):
        table.add_column(title, justify="right")
    for name, score in scores.videos.items():
        table.add_row(Text(_escape_control_characters(name)), *_format_score_row(score))
    overall = scores.overall
    table.add_row("all", *_format_score_row(overall), style="bold")
    Console().print(table)
    precision, recall = ("-" if v is None else f"{v:.1%}" for v in (overall.absence_precision, overall.absence_recall))
    print_line(f"Presence errors: {overall.wrong_verdicts:.2%}. Absence: precision {precision}, recall {recall}.")
