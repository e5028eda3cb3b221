"""The GPU and memory that a Dask worker uses."""

from contextlib import nullcontext
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch

from coseg_torch.pipeline import executor
from coseg_torch.settings import Resources
from coseg_torch.utils import devices


@dataclass(frozen=True)
class FakeContext:
    device: torch.device


@pytest.mark.parametrize(
    ("requested", "expected"),
    [("auto", [0, 1, 2, 0]), ("cuda", [0, 1, 2, 0]), ("cuda:0", [0] * 4), ("cuda:2", [2] * 4)],
)
def test_workers_use_the_requested_gpu_as_current_device(monkeypatch, requested, expected):
    distributed = pytest.importorskip("distributed", reason="needs the cluster extra")
    monkeypatch.setattr(devices, "_run_kernel", lambda _: None)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    current, selected, plugins = [], [], {"shared": SimpleNamespace(arguments=())}
    monkeypatch.setattr(torch.cuda, "_exchange_device", current.append)
    monkeypatch.setattr(torch.cuda, "_maybe_exchange_device", lambda _: current.pop())
    monkeypatch.setattr(executor, "_start_local_cluster", lambda _: nullcontext())
    monkeypatch.setattr(distributed, "Client", lambda *_, **__: nullcontext())
    monkeypatch.setattr(distributed, "get_worker", lambda: SimpleNamespace(name=len(selected), plugins=plugins))
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    context = FakeContext(devices.select_device(requested))
    with executor.start_executor(context, Resources(device=requested, workers=4)) as started:
        assert current == [context.device.index]
        for _ in range(4):
            executor._run_on_worker(
                lambda context, *_: selected.append((context.device.index, current[-1])),
                context,
                started.worker_resources,
                (),
                "shared",
            )
    assert selected == list(zip(expected, expected, strict=True))


@pytest.mark.parametrize(("limit", "warned"), [("3GB", True), (0, False)])
def test_low_worker_memory_limit_logs_a_warning(caplog, limit, warned):
    distributed = pytest.importorskip("distributed", reason="needs the cluster extra")
    no_dashboard = {
        "dashboard_address": None,
        "scheduler_kwargs": {"dashboard": False, "dashboard_address": "127.0.0.1:0"},
    }
    with (
        distributed.LocalCluster(
            n_workers=1, processes=False, protocol="tcp://", host="127.0.0.1", memory_limit=limit, **no_dashboard
        ) as cluster,
        executor.start_executor(FakeContext(torch.device("cpu")), Resources(scheduler=cluster.scheduler_address)),
    ):
        assert ("--memory-limit 0" in caplog.text) == warned
