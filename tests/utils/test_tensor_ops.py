import numpy as np
import pytest
import torch

from coseg_torch.utils import tensor_ops


@pytest.mark.parametrize("item_count", [1, 2, 7, 100])
def test_batches_are_concatenated_in_order(item_count, device):
    values = torch.arange(item_count, device=device)
    doubled, unchanged = tensor_ops.run_in_batches(
        lambda batch: (2 * values[batch], values[batch]), item_count, 5 << 20, device
    )
    assert torch.equal(doubled, 2 * values) and torch.equal(unchanged, values)


def test_a_gpu_batch_is_halved_when_memory_runs_out(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (3 * 6, 0))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 3 * 14)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda device: 3 * 4)  # so 16 items fit in a third
    batch_sizes = []

    def run_batch(batch, capacity=5):
        batch_sizes.append(batch.stop - batch.start)
        if batch_sizes[-1] > capacity:
            raise torch.OutOfMemoryError
        return (torch.arange(20)[batch],)

    assert tensor_ops.run_in_batches(run_batch, 20, 1, torch.device("cuda"))[0].tolist() == list(range(20))
    assert batch_sizes == [16, 8, 4, 4, 4, 4, 4]
    with pytest.raises(torch.OutOfMemoryError):
        tensor_ops.run_in_batches(lambda batch: run_batch(batch, 0), 20, 1, torch.device("cuda"))


def test_samples_follow_the_weights(device):
    indices = tensor_ops.sample_indices(
        torch.tensor([0.0, 1, 0, 3, 0], device=device), 400, torch.Generator().manual_seed(0)
    )
    assert indices.bincount(minlength=5).tolist() == [0, 100, 0, 300, 0]


def test_memory_is_pinned_with_the_target_gpu_current(monkeypatch):
    current, pinned_on = [0], []
    monkeypatch.setattr(torch.cuda, "_exchange_device", lambda index: (current[0], current.__setitem__(0, index))[0])
    monkeypatch.setattr(torch.cuda, "_maybe_exchange_device", torch.cuda._exchange_device)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda self: pinned_on.append(current[0]) or self)
    monkeypatch.setattr(torch.Tensor, "to", lambda self, *_, **__: self)
    tensor_ops.upload_array(np.zeros(3), torch.device("cuda", 2))
    assert (pinned_on, current) == ([2], [0])
