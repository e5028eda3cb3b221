"""The arguments that several commands share, each declared once."""

import inspect
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypedDict, get_type_hints, is_typeddict

from typer import Argument, Context, Option

from coseg_torch.settings import FeatureSettings, FlowMethod, Preset, Resources, Settings, SuperpixelMethod

if TYPE_CHECKING:
    from coseg_torch.annotations.loading import LabelInput

_LABEL_PANEL = "Labels (repeatable; write CATEGORY= first to name one)"
_METHOD_PANEL = "Method and machine"
_SCALE_PANEL = "Large runs"

Inputs = Annotated[
    list[Path], Argument(metavar="INPUT...", help="Video files, directories of frames, or directories of either.")
]
OutputDirectory = Annotated[Path, Option(metavar="DIR", help="The output directory.")]
ResultDirectory = Annotated[Path, Argument(metavar="DIR", help="The output directory of a run.")]
Photos = Annotated[bool, Option("--photos", help="Read the directory as unordered photos, not as a video's frames.")]
Instances = Annotated[bool, Option("--instances", help="Give each object its own mask, box, score and track.")]
Find = Annotated[
    list[str], Option(metavar="TEXT", help="A category to find: dog, or 'boat=a small red kayak'. Repeatable.")
]
Add = Annotated[bool, Option("--add", help="Keep the labels and --find texts that the output directory already has.")]
Unannotated = Annotated[
    Literal["auto", "absent", "unlabeled"],
    Option(
        help="What an export's images without annotations mean. auto: absent, unless most have none.",
        rich_help_panel=_LABEL_PANEL,
    ),
]
PresetName = Annotated[
    Preset,
    Option(help="fast is coarser; best has dense SAM keyframes; paper needs no weights and takes no --find."),
]


def _make_label_option(metavar: str, help_text: str) -> Any:
    return Option(metavar=metavar, help=help_text, rich_help_panel=_LABEL_PANEL)


class LabelOptions(TypedDict, total=False):
    labels: Annotated[
        list[Path],
        _make_label_option(
            "FILE",
            "A CSV with video, frame, present; a COCO file; an export or mask directory. "
            "VIDEO=PATH ties it to one video.",
        ),
    ]
    present: Annotated[
        list[str], _make_label_option("VIDEO:FRAME", "A frame, time, range (30-90) or all that shows the object.")
    ]
    absent: Annotated[
        list[str], _make_label_option("VIDEO:FRAME", "A frame, time, range or all that does not show it.")
    ]
    click: Annotated[list[str], _make_label_option("VIDEO:FRAME:X,Y", "A pixel on the object, from the top left.")]
    box: Annotated[list[str], _make_label_option("VIDEO:FRAME:X,Y,W,H", "A box around it.")]
    mask: Annotated[list[str], _make_label_option("VIDEO:FRAME:FILE", "Its mask.")]
    not_click: Annotated[
        list[str], _make_label_option("VIDEO:FRAME:X,Y", "A pixel on something that is not the object.")
    ]
    not_box: Annotated[
        list[str], _make_label_option("VIDEO:FRAME:X,Y,W,H", "A box around something that is not the object.")
    ]
    not_mask: Annotated[list[str], _make_label_option("VIDEO:FRAME:FILE", "Its mask.")]


class MachineOptions(TypedDict, total=False):
    device: Annotated[
        str, Option(metavar="auto|cpu|cuda[:N]", help="auto selects CUDA if available.", rich_help_panel=_METHOD_PANEL)
    ]
    seed: Annotated[int, Option(help="The same seed gives the same result.", rich_help_panel=_METHOD_PANEL)]
    weights: Annotated[
        Path | None,
        Option(metavar="DIR", help="A directory that `coseg download` filled.", rich_help_panel=_METHOD_PANEL),
    ]
    cache_dir: Annotated[
        Path | None,
        Option(
            metavar="DIR",
            help="Where features are cached.",
            show_default="OUT/coseg-cache",
            rich_help_panel=_SCALE_PANEL,
        ),
    ]
    cache_size: Annotated[
        float,
        Option(
            metavar="GB", help="The size limit, beyond which features are recomputed.", rich_help_panel=_SCALE_PANEL
        ),
    ]


class VideoOptions(MachineOptions, total=False):
    flow: Annotated[FlowMethod, Option(help="auto is RAFT on CUDA and DIS on a CPU.", rich_help_panel=_METHOD_PANEL)]
    superpixels: Annotated[
        SuperpixelMethod,
        Option(help="auto is fast-slic on a CPU that has it, else tensor.", rich_help_panel=_METHOD_PANEL),
    ]
    every: Annotated[
        int, Option(metavar="N", help="Analyze every Nth frame, and the labeled ones.", rich_help_panel=_SCALE_PANEL)
    ]


class WorkerOptions(TypedDict, total=False):
    workers: Annotated[
        int, Option(metavar="N", help="Start N local workers, one for each GPU.", rich_help_panel=_SCALE_PANEL)
    ]
    scheduler: Annotated[
        str | None,
        Option(
            metavar="ADDRESS", help="Join a Dask cluster that shares this file system.", rich_help_panel=_SCALE_PANEL
        ),
    ]


class ClusterOptions(VideoOptions, WorkerOptions, total=False):
    pass


class SearchOptions(MachineOptions, WorkerOptions, total=False):
    pass


def format_add_command(context: Context) -> str:
    """Return the shell command that repeats the current one with `--add`, in place of its labels and texts."""
    words = ["coseg", str(context.info_name)]
    for parameter in context.command.params:
        name, option = str(parameter.name), parameter.opts[0]
        value = context.params[name]
        if name in LabelOptions.__annotations__ or name in ("find", "add", "all_present") or value == parameter.default:
            continue
        if parameter.param_type_name == "argument":
            paths = map(str, value if isinstance(value, list | tuple) else [value])
            words += [f"./{path}" if path.startswith("-") else path for path in paths]
        elif name == "templates":
            words += [word for pair in value for word in (option, *pair)]
        else:
            words += [option] if value is True else [option, str(value)]
    return shlex.join([*words, "--add"])


def collect_label_inputs(options: LabelOptions) -> "list[LabelInput]":
    """Convert the parsed label options to the `labels` argument of the public functions."""
    from coseg_torch.annotations import LabelArgument

    values: dict[str, Any] = dict(options)
    files = values.pop("labels")
    return [*files, *(LabelArgument(name.replace("_", "-"), text) for name, texts in values.items() for text in texts)]


def expand_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Expose each key of a `TypedDict` parameter to Typer as an option, and pass their values as one dict."""
    plain_parameters, groups = [], {}
    for parameter in inspect.signature(command).parameters.values():
        if is_typeddict(parameter.annotation):
            groups[parameter.name] = get_type_hints(parameter.annotation, include_extras=True)
        else:
            plain_parameters.append(parameter)
    group_parameters = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=_get_default(name), annotation=annotation)
        for group in groups.values()
        for name, annotation in group.items()
    ]
    parameters = [*plain_parameters, *group_parameters]

    def call_command(**values: Any) -> None:
        command(**{name: {key: values.pop(key) for key in group} for name, group in groups.items()}, **values)

    call_command.__name__, call_command.__doc__ = command.__name__, command.__doc__
    call_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    call_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return call_command


def _get_default(name: str) -> object:
    """Return the default of the settings field `name`. All other options are repeatable, with a default of []."""
    return next((getattr(cls, name) for cls in (Resources, Settings, FeatureSettings) if hasattr(cls, name)), [])
