import sys
from contextlib import nullcontext

import pytest

from coseg_torch.cli import main


@pytest.fixture
def run_cli(monkeypatch, capsys):
    """Return a function that runs the command and returns its exit status, stdout and stderr."""

    def run_command(*arguments):
        monkeypatch.setattr(sys, "argv", ["coseg", *map(str, arguments)])
        monkeypatch.setattr("coseg_torch.cli.handle_interrupts", nullcontext)  # it would affect the whole test process
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code, *capsys.readouterr()

    return run_command
