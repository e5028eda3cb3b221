"""`coseg evaluate`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Option

import coseg_torch
from coseg_torch.cli import options as opt
from coseg_torch.cli.output import print_scores


def evaluate_result(
    directory: opt.ResultDirectory,
    truth: Annotated[Path, Option(metavar="DIR", help="Contains VIDEO/FRAME.png; non-zero is the object.")],
    as_json: Annotated[bool, Option("--json", help="Print JSON instead of a table.")] = False,
) -> None:
    """Score a result against ground-truth masks."""
    scores = coseg_torch.evaluate(coseg_torch.Result.load(directory), truth)
    if as_json:
        print(json.dumps(asdict(scores), indent=1))
    else:
        print_scores(scores)
