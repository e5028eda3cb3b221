"""Helpers for the benchmarks: tables, temporary directories, and measured runs of the `coseg` command."""

import os
import platform
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a Markdown table, each row as soon as it is measured."""
    print(f"\n| {' | '.join(header)} |\n{'|---' * len(header)}|")
    for row in rows:
        print(f"| {' | '.join(f'{cell:.3f}' if isinstance(cell, float) else str(cell) for cell in row)} |", flush=True)


@contextmanager
def create_temporary_directory() -> Iterator[Path]:
    with TemporaryDirectory(prefix="coseg-benchmark-") as directory:
        yield Path(directory)


def list_cases(*suites: Path) -> list[Path]:
    return [case for suite in suites for case in sorted(suite.iterdir()) if case.is_dir()]


@dataclass(frozen=True)
class ProcessCost:
    seconds: float
    gigabytes: float
    """Peak resident memory."""
    cpu_seconds: float


def get_cpu_description() -> str:
    """Return the CPU's name, the usable core count, and whether it has bfloat16 instructions. Requires Linux."""
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    name = next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), platform.machine())
    has_bfloat16 = any("avx512_bf16" in line for line in lines)
    return f"{name}, {len(os.sched_getaffinity(0))} cores, {'with' if has_bfloat16 else 'without'} bfloat16"


def run_command(*arguments: object, checkout: Path | None = None) -> ProcessCost:
    """Run `coseg` in a subprocess, optionally from another `checkout`, and measure it with start-up. Requires Linux."""
    command = [sys.executable, *["-P"] * bool(checkout), "-m", "coseg_torch", *map(str, arguments)]
    environment = os.environ | ({"PYTHONPATH": str(checkout)} if checkout else {})
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, env=environment) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"coseg {arguments[0]} failed")
    return ProcessCost(time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e9, usage.ru_utime + usage.ru_stime)
