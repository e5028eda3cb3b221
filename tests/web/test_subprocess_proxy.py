import os

import pytest

from coseg_torch.errors import CosegError, InputError
from coseg_torch.media import find_sources
from coseg_torch.web.subprocess_proxy import SubprocessProxy
from tests.web.fakes import ProxyTarget


def test_proxy_forwards_calls_generators_callbacks_and_errors_and_survives_a_crash(clips, monkeypatch):
    def raise_error(_):
        raise InputError("from the parent")

    monkeypatch.delenv("OMP_WAIT_POLICY", raising=False)
    proxy, source = SubprocessProxy(ProxyTarget), find_sources(clips)[0][0]
    try:
        assert proxy.get_wait_policy() == "PASSIVE" and "OMP_WAIT_POLICY" not in os.environ
        assert [proxy.is_known_source(source) for _ in range(2)] == [False, True]
        first, second = (proxy.map_range(lambda value: value * 2, 3) for _ in range(2))
        assert [next(first), *second, *first] == [0, 0, 2, 4, 2, 4]
        assert list(proxy.map_range(lambda _: proxy.get_wait_policy(), 1)) == ["PASSIVE"]  # a call during a step
        with pytest.raises(CosegError, match="from the parent"):
            next(proxy.map_range(raise_error, 1))
        with pytest.raises(CosegError, match="status 7"):
            proxy.exit_process(7)
        assert not proxy.is_known_source(source)
    finally:
        proxy.close()
