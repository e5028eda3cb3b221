"""`coseg photos`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Option
from typer.core import TyperCommand

import coseg_torch
from coseg_torch.cli import options as opt
from coseg_torch.cli.output import print_summary


class TemplatePairCommand(TyperCommand):
    """Parses `--template IMAGE MASK`. Typer has no annotation for a repeatable option with two values."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        next(parameter for parameter in self.params if parameter.name == "templates").nargs = 2
        pairs = self.make_parser(ctx).parse_args(list(args))[0].get("templates") or []
        remaining_args = super().parse_args(ctx, args)
        ctx.params["templates"] = pairs  # Typer's type conversion would turn each pair into one string
        return remaining_args


@opt.expand_option_groups
def segment_photos(
    context: Context,
    directory: Annotated[Path, Argument(metavar="DIR", help="The photos. A label may be just a photo's file name.")],
    out: opt.OutputDirectory,
    labels: opt.LabelOptions,
    options: opt.MachineOptions,
    find: opt.Find = [],  # noqa: B006
    add: opt.Add = False,
    unannotated: opt.Unannotated = "auto",
    templates: Annotated[
        list[str], Option("--template", metavar="IMAGE MASK", help="Any photo and its object's mask. Repeatable.")
    ] = [],  # noqa: B006
    instances: opt.Instances = False,
    preset: opt.PresetName = "default",
) -> None:
    """Find the photos that show the object, and mask it in each."""
    label_inputs = opt.collect_label_inputs(labels)
    result = coseg_torch.cosegment_photos(
        directory,
        templates,
        labels=label_inputs,
        find=find,
        out=out,
        add=add,
        unannotated=unannotated,
        instances=instances,
        preset=preset,
        **options,
    )
    print_summary(result, opt.format_add_command(context))
