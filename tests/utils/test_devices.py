"""Device selection with mocked GPUs. The error messages are those of PyTorch's CUDA library."""

import warnings

import pytest
import torch

from coseg_torch import InputError
from coseg_torch.utils import devices

OLD_DRIVER_ERROR = "The NVIDIA driver on your system is too old (found version 12020). Please update your GPU driver"
NO_KERNELS_ERROR = "CUDA error: no kernel image is available for execution on the device\nCUDA kernel errors might be"


@pytest.fixture
def mock_gpus(monkeypatch):
    def install_mocks(count, error=None, built=True, driver=True):
        def run_kernel(index):
            if error:
                warnings.warn(f"CUDA initialization: {error}", stacklevel=1)
                raise RuntimeError(error)

        monkeypatch.setattr(devices, "_run_kernel", run_kernel)
        monkeypatch.setattr(devices.shutil, "which", lambda _: "nvidia-smi" if driver else None)
        monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: built)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "GTX 1080")
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (6, 1))

    return install_mocks


@pytest.mark.parametrize(
    ("machine", "pattern"),
    [
        ({"count": 1, "error": OLD_DRIVER_ERROR}, "driver is too old .* update it"),
        ({"count": 1, "error": NO_KERNELS_ERROR}, r"no kernels for the GTX 1080 \(compute capability 6.1\); install"),
        ({"count": 1, "error": "CUDA error: out of memory\nMore"}, r"\(CUDA error: out of memory\)"),
        ({"count": 0, "built": False}, "built without CUDA; install"),
    ],
)
def test_unusable_gpu_is_reported_with_cause_and_remedy(mock_gpus, machine, pattern, caplog, recwarn):
    mock_gpus(**machine)
    with pytest.raises(InputError, match=pattern) as error_info:
        devices.select_device("cuda")
    assert devices.select_device("auto") == torch.device("cpu")
    (warning,) = caplog.messages
    assert warning.removeprefix("Running on the CPU: ")[:-1] in str(error_info.value) and "\n" not in warning
    assert not recwarn


@pytest.mark.parametrize("built", [False, True])
def test_auto_selects_the_cpu_silently_without_a_gpu(mock_gpus, caplog, built):
    mock_gpus(0, built=built, driver=False)
    assert devices.select_device("auto") == torch.device("cpu") and not caplog.messages


def test_gpu_is_selected_by_index(mock_gpus):
    mock_gpus(2)
    assert [devices.select_device(name).index for name in ("auto", "cuda", "cuda:1")] == [0, 0, 1]
    with pytest.raises(InputError, match="sees 2 GPUs"):
        devices.select_device("cuda:2")
