import itertools

import pytest

from coseg_torch.utils.prefetch import merge_streams


def test_stream_error_reaches_the_consumer():
    with pytest.raises(ZeroDivisionError), merge_streams([(1 / n for n in (1, 0))], 1, 1) as items:
        list(items)


def test_merged_streams_keep_their_own_order():
    with merge_streams([(n for n in range(20)) for _ in range(5)], 3, 2) as items:
        assert len(list(items)) == 100
    with merge_streams([(n for n in range(start, start + 20)) for start in (0, 100)], 2, 2) as items:
        assert [n for n in items if n >= 100] == list(range(100, 120))


def test_endless_stream_does_not_stall_later_ones_and_is_closed():
    endless = (0 for _ in itertools.count())
    with merge_streams([endless, (n for n in range(1, 50))], 2, 4) as items:
        assert 49 in items
    assert next(endless, "closed") == "closed"
