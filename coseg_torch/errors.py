"""The package's exceptions, and the translation of system failures into them. Each message is one line."""

import errno
import os
import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

_DISK_FULL_CODES = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_ACCESS_DENIED_CODES = (errno.EROFS, errno.EACCES, errno.EPERM)
_CPU_ALLOCATOR_NAME = "DefaultCPUAllocator"  # PyTorch names it in a plain RuntimeError when host memory runs out


class CosegError(Exception):
    """A run could not finish. The command exits with status 1."""


class InputError(CosegError, ValueError):
    """An argument or an input file cannot be used, and nothing was changed. The command exits with status 2."""


@contextmanager
def translate_system_errors(directories: Sequence[Path], rerun_effect: str = "resumes") -> Iterator[None]:
    """Re-raise out-of-memory, disk-full and permission errors as a `CosegError` that names the remedy.

    Args:
        directories: Absolute paths of the directories that the enclosed block writes to; at least one.
        rerun_effect: The verb that completes "the same command ..." in the message.
    """
    try:
        yield
    except CosegError:
        raise
    except Exception as error:
        message = _format_memory_error(error, rerun_effect) or _format_disk_error(error, directories, rerun_effect)
        if message:
            raise CosegError(message) from error
        raise


def _format_memory_error(error: Exception, rerun_effect: str) -> str | None:
    torch = sys.modules.get("torch")  # if PyTorch was never imported, it did not raise the error
    rerun = f"the same command {rerun_effect}"
    if isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and _CPU_ALLOCATOR_NAME in str(error)):
        return f"out of memory; close other programs and {rerun}"
    if torch and isinstance(error, torch.OutOfMemoryError):
        return f"the GPU is out of memory; free some and {rerun}, or use --preset fast or --device cpu"
    return None


def _format_disk_error(error: Exception, directories: Sequence[Path], rerun_effect: str) -> str | None:
    # Libraries written in Rust, such as safetensors, give the errno only in the message.
    codes = [
        code
        for code in _DISK_FULL_CODES + _ACCESS_DENIED_CODES
        if getattr(error, "errno", None) == code or f"(os error {code})" in str(error)
    ]
    if not codes:
        return None
    file, cause = getattr(error, "filename", None), os.strerror(codes[0]).lower()
    file = Path(file).absolute() if isinstance(file, str | os.PathLike) else None
    if codes[0] in _ACCESS_DENIED_CODES:
        return f"{file or directories[0]}: {cause}; allow access and the same command {rerun_effect}"
    path = next((directory for directory in directories if file and file.is_relative_to(directory)), file)
    path = path or min(directories, key=_get_free_bytes)
    return f"{path}: {cause}; free disk space and the same command {rerun_effect}"


def _get_free_bytes(directory: Path) -> int:
    return shutil.disk_usage(next(path for path in (directory, *directory.parents) if path.exists())).free
