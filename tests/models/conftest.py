import pytest
import torch


@pytest.fixture(params=["float32", "half", "int8", "int8 and half"])
def precision(request, device, monkeypatch):
    """Make the networks that the test loads on `device` compute in this precision."""
    if "int8" in request.param and (device.type == "cuda" or not torch.cpu._is_vnni_supported()):
        pytest.skip("needs a CPU with AVX-512 VNNI")
    half_dtype = torch.float16 if device.type == "cuda" else torch.bfloat16
    dtype = half_dtype if "half" in request.param else torch.float32
    monkeypatch.setattr("coseg_torch.models.layers.get_half_dtype", lambda _: dtype)
    monkeypatch.setattr("coseg_torch.models.layers.prefers_int8", lambda _: "int8" in request.param)
    return request.param
