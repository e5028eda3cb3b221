import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from coseg_torch.models.batching import ImageBatcher


@pytest.mark.parametrize("batch_size", [1, 4])
def test_each_caller_gets_its_own_outputs_from_batches_of_one_size(batch_size):
    generator, batch_sizes = torch.Generator().manual_seed(0), set()
    requests = [torch.rand(1 + n % 6, 2 + n % 3, generator=generator) for n in range(40)]

    def encode(images):
        batch_sizes.add(len(images))
        time.sleep(0.001)
        return images * 2, images.amax(1)

    with ThreadPoolExecutor(6) as callers:
        results = list(callers.map(ImageBatcher(encode, batch_size), requests, timeout=60))
    assert batch_sizes == {batch_size}
    for images, (doubled, maxima) in zip(requests, results, strict=True):
        assert torch.equal(doubled, images * 2) and torch.equal(maxima, images.amax(1))


def test_requests_that_arrive_during_a_batch_share_the_next_one():
    batches, first_batch_started = [], threading.Event()

    def encode(images):
        batches.append(set(images.tolist()))
        first_batch_started.set()
        deadline = time.monotonic() + 30
        while len(batches) == 1 and len(batcher._pending) < 4 and time.monotonic() < deadline:
            time.sleep(0.001)
        return (images,)

    batcher = ImageBatcher(encode, 4)
    with ThreadPoolExecutor(4) as callers:
        callers.submit(batcher, torch.tensor([0]))
        first_batch_started.wait(30)
        list(callers.map(batcher, torch.tensor([[1], [2], [3]])))
    assert batches == [{0}, {1, 2, 3}]


def test_failed_request_does_not_join_a_later_batch():
    def encode(images):
        if (images < 0).any():
            raise torch.OutOfMemoryError
        return (images,)

    batcher = ImageBatcher(encode, 4)
    with pytest.raises(torch.OutOfMemoryError):
        batcher(torch.tensor([-1]))
    assert batcher(torch.tensor([5]))[0].tolist() == [5]
