"""The runner for videos and photos: indexing, training, retrieval and inference, then publication of the result."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Literal

import torch

from coseg_torch.annotations import Label
from coseg_torch.annotations.label import DEFAULT_CATEGORY
from coseg_torch.classification.checkpoint import Checkpoint, Version1Model, migrate_version1_model, save_checkpoint
from coseg_torch.errors import InputError
from coseg_torch.label_history import list_run_categories, write_label_backup
from coseg_torch.media import SkippedFile, Source
from coseg_torch.pipeline.context import RunContext
from coseg_torch.pipeline.context_training import train_auto_context
from coseg_torch.pipeline.estimate import estimate_cost
from coseg_torch.pipeline.executor import Executor, start_executor
from coseg_torch.pipeline.feature_cache import make_cache_key
from coseg_torch.pipeline.frame_labels import check_mask_sizes
from coseg_torch.pipeline.frame_pool import FramePool
from coseg_torch.pipeline.indexing import index_videos
from coseg_torch.pipeline.inference import run_inference
from coseg_torch.pipeline.photo_exemplars import add_exemplars
from coseg_torch.pipeline.progress import ProgressCallback
from coseg_torch.pipeline.source_changes import run_without_changed_sources
from coseg_torch.pipeline.training import TrainingResult, train_model
from coseg_torch.pipeline.training_frames import load_training_data
from coseg_torch.pipeline.video import IndexedVideo, VideoInput, create_video_inputs
from coseg_torch.pipeline.video_inference import InferenceConfig
from coseg_torch.results import Question, Result, ResultWriter, RunInfo
from coseg_torch.settings import Resources
from coseg_torch.utils.serialization import move_to_device
from coseg_torch.utils.timing import collect_timings, time_stage

_CPU = torch.device("cpu")


@dataclass(frozen=True)
class RunRequest:
    """The validated inputs of a run."""

    sources: Sequence[Source]
    skipped: Sequence[SkippedFile]
    resources: Resources
    labels: list[Label]
    all_present: bool = False
    checkpoint: Checkpoint | None = None
    instances: bool = False
    template_sources: Sequence[Source] = ()
    """Photos that are used for training but get no output."""
    command: Literal["run", "apply", "photos"] = "run"

    queries: Mapping[str, str] = field(default_factory=dict)
    """Descriptions by category name."""
    dropped_labels: Sequence[Label] = ()
    """The labels of the output directory's earlier run that `labels` lack. They are written to a backup file."""

    @property
    def categories(self) -> list[str]:
        return (
            list(self.checkpoint.category_names) if self.checkpoint else list_run_categories(self.queries, self.labels)
        )


def _format_summary(
    request: RunRequest, config: InferenceConfig, video_count: int, labeled_frames: Mapping[str, Mapping[int, bool]]
) -> str:
    """Describe how the categories were chosen. `labeled_frames` has the format of `RunInfo.labels`."""
    present = sum(sum(frames.values()) for frames in labeled_frames.values())
    absent = sum(map(len, labeled_frames.values())) - present
    unit, is_plural = "photo" if request.sources[0].is_photo_collection else "frame", len(request.categories) > 1
    if request.checkpoint:
        return f"The {'categories come' if is_plural else 'category comes'} from a saved model."
    names = {name: one.name for name, one in zip(config.category_names, config.model.categories, strict=True)}
    origins = [", ".join(f'"{text}"' for text in request.queries.values())] if request.queries else []
    if present or (absent and origins):
        origins.append(f"{present} {unit}{'s' * (present != 1)} labelled present and {absent} labelled absent")
    sentences = [f"The {'categories come' if is_plural else 'object comes'} from {' and from '.join(origins)}."]
    if request.all_present:
        sentences = [*sentences[: len(origins)], f"Every {unit} was taken to show the object."]
    elif not origins:
        inputs = "photos" if unit == "photo" else "videos" if video_count > 1 else ""
        description = f"the one that the {inputs} have in common" if inputs else "the video's main object"
        sentences = [f"No {unit} was labelled present, so the object is {description}."]
    for category in request.categories:
        text, name = request.queries.get(category), names.get(category)
        if text and category not in names:
            sentences.append(f'Nothing matches "{text}".')
        elif text and name is None:
            sentences.append(f'"{text}" does not explain the labels, so they alone define {category}.')
        elif not text and name is not None and name.text != category:
            sentences.append(f"{'It' if category == DEFAULT_CATEGORY else category} looks like: {name.text}.")
    return " ".join(sentences)


def run_indexing(
    executor: Executor, videos: Sequence[VideoInput], skipped: list[SkippedFile], progress: ProgressCallback
) -> list[IndexedVideo]:
    """Return the videos that have readable frames, with their indexes. Read errors are appended to `skipped`."""
    total = sum(video.source_frame_count for video in videos)
    results = executor.map_tasks(index_videos, videos, lambda done: progress("Looking", min(done, total), total))
    skipped += [error for _, errors in results for error in errors]
    indexed = [(video, index) for video, (index, _) in zip(videos, results, strict=True) if index.frame_count]
    labeled_categories = {label.category for video in videos for label in video.labels if label.present}
    readable_categories = {
        label.category
        for video, index in indexed
        for label in video.labels
        if label.present and index.find_positions(label.frames)
    }
    if not indexed or labeled_categories - readable_categories:
        problem = "no frame labelled present could be read" if indexed else "no frame could be read"
        raise InputError(f"{problem}: {'; '.join(map(str, skipped[:3]))}")
    for video, index in indexed:
        check_mask_sizes(video, index)
    return indexed


def _run_training(
    executor: Executor, videos: Sequence[IndexedVideo], request: RunRequest, progress: ProgressCallback
) -> tuple[InferenceConfig, list[Question]]:
    """Train or load the model, and list ambiguous labels. A category without an example is left out."""
    context, checkpoint, categories = executor.context, request.checkpoint, request.categories
    pool = FramePool(executor, [(video, index.full) for video, index in videos], progress)
    if checkpoint is None:
        trained = train_model(pool, categories, request.queries, request.all_present)
    elif isinstance(checkpoint.model, Version1Model):
        unlabeled = load_training_data(pool, [[] for _ in videos])[1]
        model = migrate_version1_model(move_to_device(checkpoint.model, context.device), unlabeled, context.settings)
        trained = TrainingResult(model, categories, [])
    else:
        trained = TrainingResult(checkpoint.model, categories, [])
    model, names = trained.model, trained.category_names
    category_ids = [categories.index(name) + 1 for name in names]
    config = InferenceConfig(model, names, category_ids, request.all_present, request.instances)
    if checkpoint is None and names:
        collections = [(video, index) for video, index in videos if video.source.is_photo_collection and video.labels]
        with time_stage("learning"):
            config = replace(config, model=add_exemplars(context, collections, model, names, request.queries))
            if context.settings.loop.context:
                config = replace(config, model=train_auto_context(context, pool.videos, config))
    return replace(config, model=move_to_device(config.model, _CPU)), trained.questions


def _compute_run_signature(
    request: RunRequest, videos: Sequence[VideoInput], info: RunInfo, context: RunContext
) -> str:
    """Hash the source code and all inputs. A run resumes an interrupted one exactly if their signatures are equal."""
    inputs = [(video.source.name, video.fingerprint) for video in videos]
    model_checksum = request.checkpoint and request.checkpoint.checksum
    return make_cache_key(
        inputs, info.marks, info.settings, info.categories, info.instances, context.feature_identity, model_checksum
    )


def run_pipeline(
    request: RunRequest, output_directory: Path, context: RunContext, progress: ProgressCallback
) -> Result:
    """Find and segment the categories in every source, and write the result to `output_directory`."""
    return run_without_changed_sources(lambda current: _run_once(current, output_directory, context, progress), request)


def _run_once(request: RunRequest, output_directory: Path, context: RunContext, progress: ProgressCallback) -> Result:
    start_time, skipped, stride = time.perf_counter(), list(request.skipped), request.resources.every
    sources = [*request.sources, *request.template_sources]
    videos = create_video_inputs(context, sources, request.labels, stride)
    context.check_weights(needs_flow=not all(source.is_photo_collection for source in sources))
    progress(estimate_cost(context, videos, output_directory), 0, 0)
    settings = asdict(context.settings)
    settings |= {"device": str(context.device), "every": stride, "all_present": request.all_present}
    settings["find"] = dict(request.queries)
    info = RunInfo(request.command, "", settings, categories=request.categories, instances=request.instances)
    info.record_labels(request.labels)
    signature = _compute_run_signature(request, videos, info, context)
    with (
        ResultWriter(output_directory, signature, saves_model=request.checkpoint is None) as writer,
        start_executor(context, request.resources) as executor,
        collect_timings() as timings,
    ):
        writers = {source.name: writer.create_video_writer(source.name) for source in request.sources}
        indexed = run_indexing(executor, videos, skipped, progress)
        config, questions = _run_training(executor, indexed, request, progress)
        if not request.checkpoint:
            save_checkpoint(writer.model_path, config.model, config.category_names, context.settings)
        tasks = [(video, index, writers[video.source.name]) for video, index in indexed if video.source.name in writers]
        total = sum(index.frame_count for _, index, _ in tasks)
        executor.map_tasks(run_inference, tasks, lambda done: progress("Drawing masks", done, total), config)
        timings["total"] = time.perf_counter() - start_time
        summary = _format_summary(request, config, len(tasks), info.labels)
        for source in sources:
            source.check_unchanged()
        if count := len(request.dropped_labels):
            settings["label_backup"] = write_label_backup(output_directory, request.dropped_labels).name
            summary += (
                f" The earlier run had {count} other label{'s' * (count > 1)}, now kept in {settings['label_backup']}."
            )
        info = replace(info, summary=summary, timings=dict(timings), skipped=skipped, questions=questions)
        return writer.commit(request.sources, info)
