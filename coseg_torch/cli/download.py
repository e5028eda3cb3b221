"""`coseg download`."""

from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from coseg_torch.cli.output import print_line
from coseg_torch.errors import CosegError
from coseg_torch.settings import DEFAULT_ENCODER


def download_all_weights(
    weights: Annotated[Path | None, Option(metavar="DIR", help="Also copy them here, for offline use.")] = None,
) -> None:
    """Download the pretrained weights."""
    from coseg_torch.models.registry import PRETRAINED_WEIGHTS, download_weights

    failed_names = []
    for name in PRETRAINED_WEIGHTS:
        try:
            print_line(f"{name}: {download_weights(name, weights)}")
        except CosegError as error:
            print_line(f"{name}: download failed ({error.__cause__})", error=True)
            failed_names.append(name)
    if failed_names:
        raise Exit(1 if {DEFAULT_ENCODER, "sam2", "siglip2"} & set(failed_names) else 3)
