"""`coseg export`."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from coseg_torch.cli import options as opt
from coseg_torch.cli.output import print_line
from coseg_torch.errors import translate_system_errors


def export_result(
    directory: opt.ResultDirectory,
    format: Annotated[
        Literal["coco", "ytvis", "cvat", "yolo", "davis", "rgba", "overlay", "clips"], Option(help="The output format.")
    ],
    out: Annotated[Path, Option(metavar="PATH", help="A new file or directory.")],
    val: Annotated[
        float | None,
        Option(metavar="SHARE", help="For coco and yolo: the validation split, by video.", show_default="0.2 for yolo"),
    ] = None,
    min_score: Annotated[
        float | None,
        Option(
            metavar="SCORE", help="Leave out frames with a mask that scores less.", show_default="0.7 for coco and yolo"
        ),
    ] = None,
    distinct: Annotated[
        bool | None,
        Option(
            "--distinct/--no-distinct", help="Leave out nearly identical frames.", show_default="on for coco and yolo"
        ),
    ] = None,
    max_per_video: Annotated[
        int | None,
        Option(
            metavar="N",
            help="For coco and yolo: the most object frames from one video; 0 for no cap.",
            show_default="automatic",
        ),
    ] = None,
    background: Annotated[
        str | None,
        Option(
            metavar="SHARE",
            help="For coco and yolo: the largest share of background images, or `all`.",
            show_default="0.1",
        ),
    ] = None,
    exclude: Annotated[
        list[str] | None, Option(metavar="VIDEO", help="Leave out a video or photo. Repeatable.")
    ] = None,
    all_frames: Annotated[
        bool, Option("--all-frames", help="For coco and yolo: keep every frame that you have not rejected.")
    ] = False,
    split_objects: Annotated[
        bool | None,
        Option(
            "--split-objects/--no-split-objects",
            help="For coco, yolo and cvat: write far-apart parts of a mask as separate annotations.",
            show_default="on",
        ),
    ] = None,
    polygons: Annotated[bool, Option("--polygons", help="For coco: polygons instead of RLE.")] = False,
    inputs: Annotated[
        list[Path] | None, Option(metavar="INPUT", help="The inputs' new location, if they have moved. Repeatable.")
    ] = None,
) -> None:
    """Write a result as a training set, masks, cut-outs or videos."""
    from coseg_torch.pipeline.progress import create_progress_callback
    from coseg_torch.results import write_export

    with translate_system_errors([out.absolute()], rerun_effect="works"), create_progress_callback(True) as progress:
        summary = write_export(
            directory,
            format,
            out,
            inputs=inputs or None,
            progress=progress,
            val=val,
            min_score=min_score,
            distinct=distinct,
            max_per_video=max_per_video,
            background=_parse_background(background),
            exclude=exclude,
            all_frames=all_frames,
            split_objects=split_objects,
            polygons=polygons,
        )
    for line in summary.format_lines():
        print_line(line)
    if format == "coco" and not val and out.is_dir():
        print_line("The set has no validation split. Add --val 0.2 for one, in the layout that RF-DETR reads.")
    print_line(f"Wrote {out.absolute()}")


def _parse_background(text: str | None) -> float | str | None:
    """Parse a share. Other text is passed on, to be validated with the other options."""
    try:
        return None if text is None else float(text)
    except ValueError:
        return text
