#!/usr/bin/env python3
"""Set coseg-torch up in `.venv`, or in the active virtual environment, and then run the demo or the tests.

python3 start.py demo [OPTION...]     the options of `coseg demo`
python3 start.py test [OPTION...]     the options of pytest
python3 start.py install [EXTRAS]     such as cluster
"""

import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent


def ensure_environment() -> Path:
    """Return the active virtual environment's interpreter, or that of `.venv`, which is created if necessary."""
    if sys.prefix != sys.base_prefix:
        return Path(sys.executable)
    python = ROOT / ".venv" / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    if not python.with_stem("pip").exists():
        venv.create(ROOT / ".venv", with_pip=True)
    return python


def install_package(python: Path, extras: str) -> None:
    pip = [str(python), "-m", "pip", "--disable-pip-version-check", "install", "--quiet"]
    print(f"Installing into {python.parents[1]}. The first time, PyTorch takes some minutes.", flush=True)
    if subprocess.call([*pip, "--editable", f".[{extras}]" if extras else "."], cwd=ROOT):
        sys.exit("The installation failed; pip's message is above.")
    # fast-slic cannot be a dependency, since it does not build in pip's isolated environment.
    steps = ["cython", "setuptools", "wheel"], ["--no-build-isolation", "fast-slic"]
    if any(subprocess.run([*pip, *step], capture_output=True).returncode for step in steps):
        print("fast-slic did not build (it needs a C++ compiler). The built-in superpixels will be used.", flush=True)


def main() -> int:
    command, *options = sys.argv[1:] or [""]
    if command not in ("demo", "test", "install"):
        sys.exit(__doc__)
    if sys.version_info < (3, 11):  # noqa: UP036 (this script runs before anything has checked)
        sys.exit("coseg-torch needs Python 3.11 or later.")
    python = ensure_environment()
    install_package(python, {"demo": "", "test": "dev", "install": ",".join(options)}[command])
    if command == "demo":
        return subprocess.call([python, "-m", "coseg_torch", "demo", *options])
    if command == "test":
        return subprocess.call([python, "-m", "pytest", "--numprocesses=2", "--dist=loadfile", *options], cwd=ROOT)
    return 0


if __name__ == "__main__":
    sys.exit(main())
