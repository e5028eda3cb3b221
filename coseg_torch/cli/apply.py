"""`coseg apply`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import coseg_torch
from coseg_torch.cli import options as opt
from coseg_torch.cli.output import print_summary
from coseg_torch.settings import Preset


@opt.expand_option_groups
def apply_model(
    model: Annotated[Path, Argument(metavar="MODEL", help="A model.safetensors from `coseg run` or `coseg photos`.")],
    inputs: opt.Inputs,
    out: opt.OutputDirectory,
    options: opt.ClusterOptions,
    photos: opt.Photos = False,
    instances: opt.Instances = False,
    preset: Annotated[Preset | None, Option(help="As for `coseg run`.", show_default="the model's")] = None,
) -> None:
    """Find a saved model's categories in new videos or photos."""
    result = coseg_torch.apply(model, inputs, out=out, photos=photos, instances=instances, preset=preset, **options)
    print_summary(result)
