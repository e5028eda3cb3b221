"""The `coseg` command, a thin wrapper around the public functions. Each subcommand has its own module."""

import sys

from coseg_torch.cli.interrupt import handle_interrupts
from coseg_torch.errors import CosegError, InputError
from coseg_torch.utils.process import configure_process


def main() -> None:
    """Run the command line. An expected error prints one line and sets the exit status, without a traceback."""
    with handle_interrupts():
        configure_process()
        from coseg_torch.cli.app import app
        from coseg_torch.cli.output import print_line

        try:
            app(prog_name="coseg")
        except (CosegError, OSError, MemoryError) as error:
            print_line(f"coseg: {str(error) or 'out of memory'}", error=True)
            sys.exit(2 if isinstance(error, InputError) else 1)
