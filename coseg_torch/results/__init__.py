"""The result type, its files, metrics, exports and the report. Nothing here imports torch."""

from coseg_torch.results.changes import find_stale_causes, load_corrections, mark_outdated
from coseg_torch.results.evaluation.metrics import Score, boundary_f, jaccard, pixel_error
from coseg_torch.results.evaluation.scoring import Scores, evaluate
from coseg_torch.results.exports import (
    EXPORT_FORMATS,
    EXPORT_OPTIONS,
    ExportSummary,
    export,
    preview_export,
    write_export,
)
from coseg_torch.results.records import ObjectResult
from coseg_torch.results.result import FrameResult, Result, VideoResult
from coseg_torch.results.run_info import Detection, Question, RunInfo
from coseg_torch.results.staging import VideoWriter
from coseg_torch.results.suggestions import Suggestion, suggest
from coseg_torch.results.writer import ResultWriter

__all__ = [
    "EXPORT_FORMATS",
    "EXPORT_OPTIONS",
    "Detection",
    "ExportSummary",
    "FrameResult",
    "ObjectResult",
    "Question",
    "Result",
    "ResultWriter",
    "RunInfo",
    "Score",
    "Scores",
    "Suggestion",
    "VideoResult",
    "VideoWriter",
    "boundary_f",
    "evaluate",
    "export",
    "find_stale_causes",
    "jaccard",
    "load_corrections",
    "mark_outdated",
    "pixel_error",
    "preview_export",
    "suggest",
    "write_export",
]
