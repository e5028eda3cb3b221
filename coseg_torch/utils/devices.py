"""Device selection, with a diagnosis when a GPU is unusable."""

import logging
import re
import shutil
import warnings
from contextlib import AbstractContextManager, nullcontext

import torch

from coseg_torch.errors import InputError

_INSTALL_ADVICE = "install a PyTorch build for {} from https://pytorch.org/get-started/locally/"


def select_device(name: str | torch.device) -> torch.device:
    """Resolve a device name to a working device.

    Args:
        name: `auto`, `cpu`, `cuda` or `cuda:N`. `auto` falls back from CUDA to the CPU, and logs a warning if the
            machine has a GPU that cannot be used.

    Raises:
        InputError: `name` is invalid, or names a GPU that cannot run a kernel.
    """
    name = str(name)
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", name):
        raise InputError(f"device must be auto, cpu, cuda or cuda:N, not {name!r}")
    if name == "cpu":
        return torch.device("cpu")
    index = int(name.partition(":")[2] or 0)
    with warnings.catch_warnings(action="ignore"):  # PyTorch's warnings repeat the diagnosis over many lines
        gpu_count = torch.cuda.device_count()  # queries NVML, so it counts unusable GPUs too
        diagnosis = _diagnose_gpu(index) if index < gpu_count else _diagnose_missing_gpu(gpu_count)
    if diagnosis is None:
        return torch.device("cuda", index)
    if name != "auto":
        raise InputError(f"--device {name}: {diagnosis}, or use --device cpu")
    if gpu_count or _lacks_cuda_build():
        logging.getLogger("coseg_torch").warning("Running on the CPU: %s.", diagnosis)
    return torch.device("cpu")


def use_device(device: torch.device) -> AbstractContextManager[object]:
    """Make `device` this thread's current GPU, so that nothing opens a CUDA context on GPU 0. A no-op for the CPU."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def _lacks_cuda_build() -> bool:
    """Whether an NVIDIA driver is installed but PyTorch was built without CUDA, as PyPI's Windows wheel is."""
    return not torch.backends.cuda.is_built() and shutil.which("nvidia-smi") is not None


def _diagnose_missing_gpu(gpu_count: int) -> str:
    """Return why no GPU has the requested index, and the remedy."""
    if gpu_count:
        return f"PyTorch sees {gpu_count} GPU{'s' * (gpu_count > 1)}, numbered from 0; name one that exists"
    if _lacks_cuda_build():
        return f"PyTorch {torch.__version__} was built without CUDA; {_INSTALL_ADVICE.format('CUDA')}"
    return "PyTorch sees no usable CUDA GPU here; check `nvidia-smi` and CUDA_VISIBLE_DEVICES"


def _run_kernel(index: int) -> None:
    torch.ones(1, device=torch.device("cuda", index)).item()


def _diagnose_gpu(index: int) -> str | None:
    """Return why GPU `index` is unusable and the remedy, or None. Only running a kernel is conclusive."""
    try:
        _run_kernel(index)
    except RuntimeError as error:
        cause, build = str(error).partition("\n")[0], f"PyTorch {torch.__version__}"
        if "too old" in cause or "driver version is insufficient" in cause:
            advice = _INSTALL_ADVICE.format("an older CUDA")
            return f"the NVIDIA driver is too old for {build} with CUDA {torch.version.cuda}; update it, or {advice}"
        if "no kernel image" in cause:
            major, minor = torch.cuda.get_device_capability(index)
            gpu_name = f"{torch.cuda.get_device_name(index)} (compute capability {major}.{minor})"
            return f"{build} has no kernels for the {gpu_name}; {_INSTALL_ADVICE.format('this GPU')}"
        return f"GPU {index} does not initialize ({cause}); check it with `nvidia-smi`"
    return None
