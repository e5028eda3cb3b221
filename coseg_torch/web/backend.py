"""The page's calls into the pipeline. All of them execute in child processes."""

import importlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, cast

import coseg_torch
from coseg_torch.annotations import Label
from coseg_torch.media import Source
from coseg_torch.pipeline.progress import ProgressCallback
from coseg_torch.web.state.previews import Previewer
from coseg_torch.web.state.search import Searcher
from coseg_torch.web.subprocess_proxy import SubprocessProxy


@dataclass(frozen=True)
class PipelineBackend:
    """Picklable. `options` are keywords of `discover`."""

    inputs: Any
    output_directory: Path
    photos: bool
    options: dict[str, Any]

    def create_previewer(self) -> Previewer:
        return cast(Previewer, SubprocessProxy(partial(_load_previewer, self.output_directory, self.options)))

    def create_searcher(self, sources: Sequence[Source]) -> Searcher:
        factory = partial(_load_searcher, sources, self.output_directory, self.options)
        return cast(Searcher, SubprocessProxy(factory))

    def import_pipeline(self) -> None:
        """Import the modules that every run needs, which takes seconds."""
        importlib.import_module("coseg_torch.pipeline.runner")

    def run_pipeline(
        self,
        labels: Sequence[Label],
        queries: Mapping[str, str],
        instances: bool,
        progress: ProgressCallback,
        backup_labels: bool = True,
    ) -> None:
        """With `backup_labels`, the previous result's labels that `labels` lack are saved to a backup file."""
        run = coseg_torch.cosegment_photos if self.photos else coseg_torch.discover
        arguments: dict[str, Any] = {"labels": list(labels), "find": dict(queries) or None, "instances": instances}
        run(
            self.inputs,
            out=self.output_directory,
            progress=progress,
            backup_labels=backup_labels,
            **arguments,
            **self.options,
        )


def _load_previewer(output_directory: Path, options: dict[str, Any]) -> object:
    from coseg_torch.pipeline.preview import MaskPreviewer

    return MaskPreviewer(output_directory, **options)


def _load_searcher(sources: Sequence[Source], output_directory: Path, options: dict[str, Any]) -> object:
    from coseg_torch.pipeline.search import Searcher

    return Searcher(sources, output_directory, **options)
