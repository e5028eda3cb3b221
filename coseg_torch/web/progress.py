"""Combines the progress of a run's stages into one completed fraction and one estimate of the remaining time."""

from collections.abc import Mapping

STAGE_FRACTIONS = {"Looking": 0.25, "Matching names": 0.15, "Learning": 0.15, "Drawing masks": 0.45}
"""Each stage's assumed fraction of a run. It also gives the remaining time until a run has measured the stages."""

_MIN_MEASURED_SECONDS = 1.0  # of a stage, before its rate is used


class ProgressEstimator:
    """`previous_durations` holds the last run's seconds by stage. All times are seconds on one arbitrary clock."""

    def __init__(self, start: float, previous_durations: Mapping[str, float]) -> None:
        self.durations: dict[str, float] = {}
        self.stage, self.fraction = "Starting…", 0.0
        self._previous_durations = previous_durations
        self._stage_start, self._initial_done = start, 0  # at the pass's first report
        self._done, self._total, self._earlier_seconds = 0, 0, 0.0  # the seconds of the stage's earlier passes
        self._end_time: float | None = None

    def record_progress(self, stage: str, done: int, total: int, now: float) -> None:
        """A stage may be reported in several passes, each with its own `total`."""
        if (stage, total) != (self.stage, self._total) or done < self._done:
            self.stage, self._total, self._stage_start, self._initial_done = stage, total, now, done
            self._earlier_seconds = self.durations.get(stage, 0.0)
        elapsed, self._done = now - self._stage_start, done
        self.durations[stage] = self._earlier_seconds + elapsed
        stages = list(STAGE_FRACTIONS)
        later_stages = stages[stages.index(stage) + 1 :] if stage in stages else []
        if stage in stages:
            pending = sum(map(STAGE_FRACTIONS.__getitem__, later_stages)) + STAGE_FRACTIONS[stage] * (1 - done / total)
            self.fraction = max(self.fraction, 1 - pending)
        if elapsed < _MIN_MEASURED_SECONDS or done <= self._initial_done:
            return
        remaining = elapsed * (total - done) / (done - self._initial_done)
        if self._previous_durations:
            remaining += sum(self._previous_durations.get(name, 0.0) for name in later_stages)
        else:
            remaining += (elapsed + remaining) * sum(
                STAGE_FRACTIONS[name] / STAGE_FRACTIONS[stage] for name in later_stages
            )
        self._end_time = now + remaining

    def get_remaining_seconds(self, now: float) -> float | None:
        """Return None until a rate has been measured."""
        return None if self._end_time is None else max(self._end_time - now, 0.0)
