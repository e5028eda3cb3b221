import os
import signal
import threading

import pytest

distributed = pytest.importorskip("distributed", reason="needs the cluster extra")


def test_local_workers_give_the_same_result_with_the_real_networks(
    run_discover, serialize_result, fish_video, require_weights
):
    require_weights("dinov2", "sam2", "siglip2")
    videos, labels = {"a": fish_video.pixels[:4], "b": fish_video.pixels[8:11]}, {"a": {1: True}}
    options = {"preset": "fast", "instances": True, "whole_patches": 100}
    alone, on_workers = (run_discover(videos, labels, workers=count, **options) for count in (0, 2))
    assert alone["b"].present_frames and serialize_result(on_workers) == serialize_result(alone)


def test_killed_worker_does_not_change_the_result(run_discover, baseline, serialize_result):
    with distributed.LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
    ) as cluster:
        victim = cluster.workers[0].pid
        killer = threading.Timer(0.1, os.kill, (victim, signal.SIGKILL))

        def kill_worker_during_inference(stage, done, total):
            if stage == "Drawing masks" and not done:
                killer.start()

        result = run_discover(scheduler=cluster.scheduler_address, progress=kill_worker_during_inference)
        assert killer.finished.is_set() and cluster.workers[0].pid != victim
    assert serialize_result(result) == serialize_result(baseline)
