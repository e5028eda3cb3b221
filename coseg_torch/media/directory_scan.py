"""Scan directories for videos and frame sequences. Every file that may hold video is either returned or reported."""

import contextlib
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from coseg_torch.media.animation import is_animation
from coseg_torch.media.image_reader import IMAGE_SUFFIX
from coseg_torch.media.names import fold_name, sort_naturally
from coseg_torch.media.source import SkippedFile, describe_error

EXPORT_MARKER = b"<!-- coseg-torch export -->\n"
"""The last bytes of an exported .mp4 or .zip file, and of an exported directory's README.md."""
_EXPORT_TAIL_BYTES = 64
_CACHE_DIRECTORY, _MASK_DIRECTORY = "coseg-cache", "masks"
_SYSTEM_FILE = re.compile(
    rf"thumbs\.db|__macosx|@eadir|\$recycle\.bin|system volume information|{_CACHE_DIRECTORY}|\.coseg.*"
    r"|\.(git|venv|cache|ipynb_checkpoints|snapshots?|stversions|trash(es|-[0-9]+)?|(trashed|pending)-[0-9]+-.*)",
    re.IGNORECASE,
)
_HIDDEN = re.compile(r"\.[\w-][\w.-]*|~\$.*")  # dotfiles and lock files, but not "...and then" or ".NET in 60 s"
_SIDECAR_SUFFIX = re.compile(
    r"\.(json|txt|[ct]sv|xlsx|ods|md|xml|html|ya?ml|ini|db|log|safetensors"  # notes, tables and models
    r"|nfo|description|url|webloc|ytdl|srt|vtt|ass|lrc|thm|lrv|xmp|aae)",  # from downloaders and cameras
    re.IGNORECASE,
)
_VIDEO_SUFFIX = re.compile(
    r"\.(mp4|m4v|mov|3g[p2]|mkv|webm|avi|m?ts|m2ts|mpe?g|vob|flv|wmv|asf|ogv|mxf|dv|gif|apng|y4m|h26[45]|hevc)",
    re.IGNORECASE,
)
_COUNTER = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|[0-9a-f]{8,}|[0-9]+([.,][0-9]+)?")
"""The variable part of the file names in a sequence: a UUID, a hash or a number."""
_MAX_COVER_IMAGES = 4
"""Up to this many unnumbered images beside videos are ignored as posters or covers, without a report."""
_APPLE_DOUBLE_BYTES = 4096  # the typical size of macOS's "._" metadata file


@dataclass(frozen=True)
class Candidate:
    """A file that may be a video, or a directory and its frame images."""

    name: str
    path: Path
    images: Sequence[Path] = ()


@dataclass
class DirectoryScanner:
    """A recursive scan of the input directories, which records excluded files in `skipped`."""

    excluded: set[Path]  # real paths of non-input files and of output directories
    mask_paths: set[Path] = field(default_factory=set)  # real paths of label masks
    input_paths: set[Path] = field(default_factory=set)  # real paths of the inputs
    skipped: list[SkippedFile] = field(default_factory=list)

    def iter_candidates(self, directory: Path, prefix: str, ancestors: tuple[Path, ...] = ()) -> Iterator[Candidate]:
        """Yield the candidates below `directory`. `prefix` is the directory's name relative to the input."""
        if get_real_path(directory) in ancestors:  # a symlink cycle
            return
        try:
            entries = self.list_entries(directory)
        except OSError as error:
            self.skipped.append(SkippedFile(str(directory), describe_error(error)))
            return
        is_result = get_real_path(directory) in self.excluded or _is_result_directory(directory)
        candidates: list[Candidate] = []
        images, name_prefix = [], f"{prefix}/" if prefix else ""
        for path in entries:
            if is_image(path) and not is_animation(path):
                images.append(path)
            elif not path.is_dir():
                if not (is_result and ancestors) or _has_media_suffix(path):
                    candidates.append(Candidate(name_prefix + path.stem, path))
            elif is_result and (
                path.name == _MASK_DIRECTORY or path.name.endswith(f"-{_MASK_DIRECTORY}")
            ):  # also empty-masks and labels-masks
                continue
            elif is_result and ancestors:
                self._report_unscanned(path, "it is inside an output directory and may be an export")
            elif is_hidden(path) or path.name.lower() == "thumbnails":
                self._report_unscanned(
                    path, "it is hidden or contains thumbnails", include_images="thumbnails" not in path.name.lower()
                )
            else:
                candidates.extend(
                    self.iter_candidates(path, name_prefix + path.name, (*ancestors, get_real_path(directory)))
                )
        if images := self._select_frames(directory, images, candidates):
            yield Candidate(prefix or directory.name, directory, images)
        yield from candidates

    def list_entries(self, directory: Path) -> list[Path]:
        """List a directory in natural order, without system files, sidecars, exports and excluded files."""
        paths, parent = list(directory.iterdir()), get_real_path(directory)
        names = {path.name for path in paths}

        def is_kept(path: Path) -> bool:
            if _SYSTEM_FILE.fullmatch(path.name) or parent / path.name in self.mask_paths:
                return False
            if _is_export(path):
                return False
            if path.name.startswith("._") and (path.name[2:] in names or path.lstat().st_size <= _APPLE_DOUBLE_BYTES):
                return False
            is_ignored = _SIDECAR_SUFFIX.fullmatch(path.suffix) or parent / path.name in self.excluded
            return not (is_ignored or (is_hidden(path) and not _has_media_suffix(path))) or path.is_dir()

        return sort_naturally(filter(is_kept, paths))

    def _report_unscanned(self, directory: Path, reason: str, include_images: bool = True) -> None:
        """Add a directory that is not scanned to `skipped`, if it contains videos or images."""
        files = _iter_files_outside_exports(directory)
        if get_real_path(directory) not in self.excluded | self.input_paths and any(
            _VIDEO_SUFFIX.fullmatch(file.suffix)
            or (include_images and is_image(file) and self.mask_paths.isdisjoint((get_real_path(file), *file.parents)))
            for file in files
        ):
            self.skipped.append(
                SkippedFile(str(directory), f"not scanned because {reason}; pass it as an input to read it")
            )

    def _select_frames(self, directory: Path, images: Sequence[Path], others: Sequence[Candidate]) -> list[Path]:
        """Select the images that are frames: all, or beside other videos only those in a numbered sequence."""
        images = _remove_thumbnails(
            images, {fold_name(candidate.path.stem) for candidate in others if candidate.path.parent == directory}
        )
        frames = [path for path in images if not is_hidden(path)] or images
        if any(candidate.images or _has_media_suffix(candidate.path) for candidate in others):
            frames = _select_numbered_sequences(frames)
        excluded_images = sorted(set(images) - set(frames))
        if len(excluded_images) > _MAX_COVER_IMAGES or _select_numbered_sequences(excluded_images):
            cause = f"{len(excluded_images)} images such as {excluded_images[0].name} are hidden or in no sequence"
            self.skipped.append(SkippedFile(str(directory), f"{cause}; move them to their own directory to read them"))
        return frames


def _iter_files_outside_exports(directory: Path) -> Iterator[Path]:
    for parent, subdirectories, names in os.walk(directory):
        subdirectories[:] = [name for name in subdirectories if not _is_export(Path(parent, name))]
        yield from (path for name in names if not _is_export(path := Path(parent, name)))


def _select_numbered_sequences(images: Sequence[Path]) -> list[Path]:
    """Select the images whose name differs from another image's only in numbers and hashes."""
    patterns = [_COUNTER.sub("0", fold_name(path.stem)) for path in images]
    pattern_counts = Counter(patterns)
    return [
        path for path, pattern in zip(images, patterns, strict=True) if "0" in pattern and pattern_counts[pattern] > 1
    ]


def _remove_thumbnails(images: Sequence[Path], video_stems: set[str]) -> list[Path]:
    """Remove clip.jpg, clip.mp4.jpg or clip-thumb.jpg beside clip.mp4, but keep a sequence such as clip_1.jpg, ..."""
    images_by_video: dict[str, list[Path]] = {}
    for path in images if video_stems else ():
        name = fold_name(path.name)
        if prefixes := [
            name[: separator.start()]
            for separator in re.finditer(r"[._ -]", name)
            if name[: separator.start()] in video_stems
        ]:
            images_by_video.setdefault(prefixes[-1], []).append(path)
    thumbnails = set[Path]()
    for video, paths in images_by_video.items():
        by_suffix = {Path("_" + fold_name(path.name)[len(video) :]): path for path in paths}
        thumbnails |= set(paths) - {by_suffix[suffix] for suffix in _select_numbered_sequences(list(by_suffix))}
    return [path for path in images if path not in thumbnails]


def is_hidden(path: Path) -> bool:
    return bool(_HIDDEN.fullmatch(path.name))


def is_image(path: Path) -> bool:
    return bool(IMAGE_SUFFIX.fullmatch(path.suffix)) and path.is_file()


def is_video_name(path: Path) -> bool:
    return bool(_VIDEO_SUFFIX.fullmatch(path.suffix))


def _has_media_suffix(path: Path) -> bool:
    """Also true for .clip.mp4.icloud, the placeholder that iCloud leaves for an evicted clip.mp4."""
    suffix = Path(path.name.removesuffix(".icloud")).suffix
    return bool(_VIDEO_SUFFIX.fullmatch(suffix) or IMAGE_SUFFIX.fullmatch(suffix))


def _is_export(path: Path) -> bool:
    is_archive = path.suffix.lower() in (".mp4", ".zip") and path.is_file()
    marked_file = path if is_archive else path / "README.md"
    with contextlib.suppress(OSError):
        if marked_file.is_file():
            with marked_file.open("rb") as file:
                file.seek(max(0, marked_file.stat().st_size - _EXPORT_TAIL_BYTES))
                return EXPORT_MARKER.strip() in file.read()
    return False


def _is_result_directory(directory: Path) -> bool:
    return (directory / _CACHE_DIRECTORY).is_dir() or (
        (directory / "run.json").is_file() and (directory / "frames.csv").is_file()
    )


def get_real_path(path: Path) -> Path:
    return Path(os.path.realpath(path))  # unlike Path.resolve, it does not raise on a symlink cycle
