"""`coseg search`."""

from typing import Annotated

from typer import Option

import coseg_torch
from coseg_torch.cli import options as opt
from coseg_torch.cli.output import print_search_result
from coseg_torch.queries import DEFAULT_HIT_COUNT


@opt.expand_option_groups
def search_frames(
    inputs: opt.Inputs,
    find: opt.Find,
    out: opt.OutputDirectory,
    options: opt.SearchOptions,
    top: Annotated[int, Option(metavar="N", min=1, help="The most shots to list for each text.")] = DEFAULT_HIT_COUNT,
    photos: opt.Photos = False,
    preset: opt.PresetName = "default",
) -> None:
    """List the frames that best match a text, one for each shot. It writes no masks."""
    print_search_result(coseg_torch.search(inputs, find, out=out, top=top, photos=photos, preset=preset, **options))
