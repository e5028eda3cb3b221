from types import SimpleNamespace

from coseg_torch.pipeline import progress


def test_redirected_output_gets_lines_while_a_stage_runs(capsys, monkeypatch):
    clock = SimpleNamespace(seconds=0)
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: clock.seconds))
    with progress.create_progress_callback(True) as report_progress:
        for clock.seconds in range(3600):
            report_progress("Indexing", clock.seconds, 3600)
        lines = capsys.readouterr().err.splitlines()
    assert lines[0] == "Indexing: 1 of 3,600 (1 s)" and 60 <= len(lines) <= 100
