import pytest

from coseg_torch.web.progress import ProgressEstimator


def simulate_run(seconds, previous_durations):
    """Simulate stages of `seconds`. Return the estimator, its fractions and its errors."""
    estimator, now, readings = ProgressEstimator(0, previous_durations), 0.0, []
    for stage, duration in seconds.items():
        for done in range(11):
            now += duration / 10 * (done > 0)
            estimator.record_progress(stage, done, 10, now)
            remaining = estimator.get_remaining_seconds(now)
            readings.append((estimator.fraction, remaining and remaining - (sum(seconds.values()) - now)))
    return estimator, *zip(*readings, strict=True)


def test_fraction_is_monotonic_and_previous_durations_give_exact_estimates():
    seconds = {"Looking": 20, "Learning": 70, "Drawing masks": 300}
    first, fractions, _ = simulate_run(seconds, {})
    assert list(fractions) == sorted(fractions) and fractions[0] == 0 and fractions[-1] == pytest.approx(1)
    _, _, errors = simulate_run(seconds, first.durations)
    assert errors[0] is None and max(map(abs, errors[1:])) < 1e-6


def test_short_early_stages_do_not_complete_the_fraction():
    _, fractions, _ = simulate_run({"Looking": 2, "Learning": 2, "Drawing masks": 300}, {})
    assert fractions[-6] < 0.8  # halfway through the last stage
