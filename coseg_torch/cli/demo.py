"""`coseg demo`."""

from pathlib import Path

import coseg_torch
from coseg_torch.cli import options as opt
from coseg_torch.cli.output import print_line, print_scores, print_summary
from coseg_torch.errors import translate_system_errors


@opt.expand_option_groups
def run_demo(
    options: opt.VideoOptions, out: opt.OutputDirectory = Path("coseg-demo"), preset: opt.PresetName = "default"
) -> None:
    """Render a few synthetic videos, run on them, and score the result."""
    from coseg_torch.demo import ensure_demo_directory

    print_line("The videos are synthetic: a clownfish, with cuts, a jellyfish as a distractor, and frames without it.")
    with translate_system_errors([out.absolute()]):
        directory = ensure_demo_directory(out)
    result = coseg_torch.discover(directory / "videos", directory / "labels.csv", out=out, preset=preset, **options)
    print_scores(coseg_torch.evaluate(result, directory / "truth"))
    print_summary(result)
