"""Registers the subcommands. Their modules defer heavy imports to call time, which keeps `--help` fast."""

import typer

from coseg_torch.cli.apply import apply_model
from coseg_torch.cli.demo import run_demo
from coseg_torch.cli.download import download_all_weights
from coseg_torch.cli.evaluate import evaluate_result
from coseg_torch.cli.export import export_result
from coseg_torch.cli.photos import TemplatePairCommand, segment_photos
from coseg_torch.cli.review import serve_review
from coseg_torch.cli.run import segment_videos
from coseg_torch.cli.search import search_frames

app = typer.Typer(
    help="Find and segment a category in many videos or photos, from its name or a few labels.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command("search")(search_frames)
app.command("run")(segment_videos)
app.command("apply")(apply_model)
app.command("photos", cls=TemplatePairCommand)(segment_photos)
app.command("review")(serve_review)
app.command("export")(export_result)
app.command("evaluate")(evaluate_result)
app.command("download")(download_all_weights)
app.command("demo")(run_demo)
