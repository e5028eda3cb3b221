"""Decode files and arrays to upright RGB frames, and encode frames to video. This package does not import torch."""

from coseg_torch.media.source import Frame, SkippedFile, Source, SourceChangedError
from coseg_torch.media.source_discovery import find_photos, find_sources
from coseg_torch.media.video_encoder import write_video, write_video_excerpt

__all__ = [
    "Frame",
    "SkippedFile",
    "Source",
    "SourceChangedError",
    "find_photos",
    "find_sources",
    "write_video",
    "write_video_excerpt",
]
