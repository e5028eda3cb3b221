"""`coseg review`."""

from typing import Annotated

from typer import Option

from coseg_torch.cli import options as opt


@opt.expand_option_groups
def serve_review(
    inputs: opt.Inputs,
    out: opt.OutputDirectory,
    options: opt.VideoOptions,
    find: opt.Find = [],  # noqa: B006
    photos: opt.Photos = False,
    instances: opt.Instances = False,
    preset: opt.PresetName = "default",
    port: Annotated[int, Option(min=0, max=65535, help="0 selects any free port.")] = 0,
    open_browser: Annotated[bool, Option("--browser/--no-browser", help="Open the page.")] = True,
) -> None:
    """Search, label, run, correct and export on a local web page."""
    from coseg_torch.web import serve

    serve(inputs, out, port, open_browser, find=find, photos=photos, instances=instances, preset=preset, **options)
