"""`coseg run`."""

from typing import Annotated

from typer import Context, Option

import coseg_torch
from coseg_torch.cli import options as opt
from coseg_torch.cli.output import print_summary


@opt.expand_option_groups
def segment_videos(
    context: Context,
    inputs: opt.Inputs,
    out: opt.OutputDirectory,
    labels: opt.LabelOptions,
    options: opt.ClusterOptions,
    find: opt.Find = [],  # noqa: B006
    add: opt.Add = False,
    unannotated: opt.Unannotated = "auto",
    all_present: Annotated[bool, Option("--all-present", help="Every frame shows the object.")] = False,
    instances: opt.Instances = False,
    preset: opt.PresetName = "default",
) -> None:
    """Find the frames that show the object, and mask it in each."""
    label_inputs = opt.collect_label_inputs(labels)
    result = coseg_torch.discover(
        inputs,
        label_inputs,
        find=find,
        out=out,
        add=add,
        unannotated=unannotated,
        all_present=all_present,
        instances=instances,
        preset=preset,
        **options,
    )
    print_summary(result, opt.format_add_command(context))
