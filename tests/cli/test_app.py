import json
import shlex
import shutil
import subprocess
import sys

import pytest
from PIL import Image

from coseg_torch import Result

NO_WEIGHTS_ARGUMENTS = ["--preset", "paper", "--flow", "dis"]


def test_run_evaluate_export_and_apply(run_cli, demo_directory, tmp_path):
    out, videos = tmp_path / "out", demo_directory / "videos"
    assert (
        run_cli("run", videos, "--labels", demo_directory / "labels.csv", "--out", out, *NO_WEIGHTS_ARGUMENTS)[0] == 0
    )
    assert json.loads(run_cli("evaluate", out, "--truth", demo_directory / "truth", "--json")[1])["overall"]["j"] > 0.8
    assert "Presence errors" in run_cli("evaluate", out, "--truth", demo_directory / "truth")[1]
    assert run_cli("export", out, "--format", "coco", "--all-frames", "--out", tmp_path / "coco.json")[0] == 0
    assert len(json.loads((tmp_path / "coco.json").read_text())["images"]) == 72
    model = out / "model.safetensors"
    assert run_cli("apply", model, videos / "kelp.mp4", "--out", tmp_path / "new", "--flow", "dis")[0] == 0
    assert Result.load(tmp_path / "new")["kelp"].present_frames >= 12


def test_dropped_labels_are_backed_up_and_the_hint_restores_them(run_cli, demo_directory, tmp_path):
    command = "run", demo_directory / "videos/kelp.mp4", "--out", tmp_path, "--every", "6", *NO_WEIGHTS_ARGUMENTS
    run_cli(*command, "--click", "kelp:12:128,72", "--absent", "kelp:2")
    status, output, _ = run_cli(*command, "--present", "kelp:14")
    assert status == 0 and "2 other labels, now kept in labels-backup-1.csv" in output
    status, output, _ = run_cli(*shlex.split(output[output.index("coseg run") :].splitlines()[0])[1:])
    result = Result.load(tmp_path)
    assert status == 0 and "backup" not in output and result.info.settings["every"] == 6
    assert result.info.labels == {"kelp": {2: False, 12: True, 14: True}}


def test_photos_takes_several_templates(run_cli, photo_collection, tmp_path):
    (directory, masks), templates = photo_collection, []
    for index in (0, 4):
        Image.fromarray(masks[index]).save(tmp_path / f"mask-{index}.png")
        templates += ["--template", directory / f"{index}.png", tmp_path / f"mask-{index}.png"]
    assert run_cli("photos", directory, *templates, "--out", tmp_path / "out", "--preset", "paper")[0] == 0
    assert Result.load(tmp_path / "out").info.labels == {directory.name: {0: True, 4: True}}


def test_skipped_file_name_is_escaped_and_status_is_3(run_cli, demo_directory, tmp_path):
    shutil.copy(demo_directory / "videos/kelp.mp4", tmp_path)
    (tmp_path / "[bold]x\x1b.mp4").touch()
    for _ in range(2):  # the output directory lies inside the input directory
        status, _, error = run_cli(
            "run", tmp_path, "--present", "kelp.mp4:12", "--out", tmp_path / "out", *NO_WEIGHTS_ARGUMENTS
        )
        assert status == 3 and "[bold]x\\x1b.mp4" in error
        assert list(Result.load(tmp_path / "out").videos) == ["kelp"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["missing.mp4"], "missing.mp4"),
        (["--labels", "missing.csv"], "missing.csv"),
        (["--present", "raef.mp4:1"], "did you mean 'reef'"),
        (["--present", "reef.mp4:500"], "500"),
        (["--present", "reef.mp4:3", "--absent", "reef.mp4:3"], "reef"),
        (["--present", "reef.mp4:3", "--all-present"], "cannot be combined"),
        (["--click", "reef:3:900,5"], "outside the frame"),
        (["--device", "cuda:99"], "CUDA"),
        (["--every", "0"], "every"),
        (["--find", "fish="], "expected printable words"),
        (["--find", "fish", "--preset", "paper"], "--find needs SigLIP"),
        (["--find", "fish", "--find", "crab", "--present", "reef:3"], "specify which category"),
        (["--find", "fish", "--weights", "missing"], "coseg download"),
    ],
)
def test_input_error_prints_one_line_and_writes_nothing(arguments, cause, run_cli, demo_directory, tmp_path):
    status, _, error = run_cli("run", demo_directory / "videos", *arguments, "--out", tmp_path / "out")
    assert status == 2 and error.count("\n") == 1 and cause in error
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("arguments", [["--help"], ["run", "missing.mp4", "--out", "unused"]])
def test_help_and_argument_errors_do_not_import_torch(arguments):
    run = subprocess.run([sys.executable, "-X", "importtime", "-m", "coseg_torch", *arguments], capture_output=True)
    modules = {line.rpartition(b"|")[2].strip() for line in run.stderr.splitlines()}
    assert b"typer" in modules and b"torch" not in modules


def test_killed_run_resumes_to_the_uninterrupted_result(run_cli, demo_directory, tmp_path):
    arguments = [
        "run",
        demo_directory / "videos",
        "--labels",
        demo_directory / "labels.csv",
        *NO_WEIGHTS_ARGUMENTS,
        "--every",
        "3",
        "--device",
        "cpu",
        "--out",
    ]
    with subprocess.Popen([sys.executable, "-m", "coseg_torch", *arguments, tmp_path / "killed"]) as process:
        while not any(tmp_path.glob("killed/.coseg/staging/*/video.json")):
            with pytest.raises(subprocess.TimeoutExpired):
                process.wait(0.02)
        process.kill()
    assert not (tmp_path / "killed/run.json").exists()
    assert [run_cli(*arguments, tmp_path / name)[0] for name in ("killed", "complete")] == [0, 0]
    assert (tmp_path / "killed/frames.csv").read_bytes() == (tmp_path / "complete/frames.csv").read_bytes()
