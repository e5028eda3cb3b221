"""The motion and appearance model of one object, and the costs that divide superpixels among touching objects."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from coseg_torch.features.superpixels import CELL_SIZE
from coseg_torch.tracking.foreground import (
    ForegroundSuperpixels,
    compute_gap,
    compute_squared_distances,
    have_similar_area,
)

MAX_PREDICTION_AGE = 12
"""The number of time steps for which an occluded object's position is extrapolated."""
MAX_REID_AGE = 50
"""The number of time steps for which an occluded object can be re-identified by appearance."""
_REID_THRESHOLD = 0.6
"""The appearance distance below which a region re-identifies an occluded object anywhere in the frame."""
_REID_PROXIMITY_BONUS = 2.0
"""Added to that threshold at the object's predicted position. It decays exponentially with distance."""
_FLOW_TOLERANCE = 1.5 * CELL_SIZE
"""The distance in pixels that a superpixel may lie from the position that the previous frame's flow predicts."""
_TEMPLATE_TOLERANCE = 0.35
"""The distance that it may lie from its position in the template, as a fraction of the object's size."""
_OBSERVATION_WEIGHT = 0.5
"""The weight of the last observation, relative to the template. It adapts to pose changes, but propagates errors."""
_TEMPLATE_DECAY = 0.95
"""The per-step decay of the area, relative to the template, that an observation needs to replace the template."""
_VELOCITY_MOMENTUM = 0.6
"""The fraction of its velocity that a fully visible object keeps at each step."""
_MAX_SAMPLES = 256
"""The maximum number of superpixels of one region that are compared, which bounds the running time."""
_SMOOTHING_ITERATIONS = 3
"""Iterations of averaging costs between neighbors of similar appearance."""


@dataclass(frozen=True)
class Track:
    """The state of one object. Times are in analyzed frames, and all positions are those at `time`."""

    observation: ForegroundSuperpixels
    """The last observation, made at `time`."""
    time: float
    template: ForegroundSuperpixels
    """The last complete and isolated observation, made at `template_time` and translated with the object since."""
    template_time: float
    velocity: np.ndarray

    @staticmethod
    def from_observation(region: ForegroundSuperpixels, time: float) -> "Track":
        return Track(region, time, region, time, np.median(region.flow, 0))

    def predict(self, time: float) -> tuple[ForegroundSuperpixels, ForegroundSuperpixels]:
        """Translate `observation` and `template` to another `time`: by flow for one step, otherwise by velocity."""
        steps, observation = time - self.time, self.observation
        is_adjacent = abs(steps) <= 1
        is_flow_reliable = is_adjacent and 2 * len(observation) > len(self.template)
        velocity = np.median(observation.flow, 0) if is_flow_reliable else self.velocity
        return (
            _translate_region(observation, steps * (observation.flow if is_adjacent else velocity)),
            _translate_region(self.template, steps * velocity),
        )

    def find_overlap(self, region: ForegroundSuperpixels, time: float) -> np.ndarray:
        """Return whether each superpixel [n] of `region` lies at the object's predicted position."""
        centers = np.concatenate([_subsample_region(predicted).centers for predicted in self.predict(time)])
        return compute_squared_distances(region.centers, centers).min(1) < _FLOW_TOLERANCE**2

    def compute_costs(self, region: ForegroundSuperpixels, time: float) -> np.ndarray:
        """Return each superpixel's cost [n], from the object's nearest superpixel in appearance and position."""
        observation, template = self.predict(time)
        tolerance = _TEMPLATE_TOLERANCE * template.size
        to_observation = _compute_joint_distances(region, _subsample_region(observation), _FLOW_TOLERANCE).min(1)
        to_template = _compute_joint_distances(region, _subsample_region(template), tolerance).min(1)
        return _OBSERVATION_WEIGHT * np.log1p(to_observation) + np.log1p(to_template)

    def compute_appearance_distance(self, region: ForegroundSuperpixels) -> float:
        """Return the mean squared distance from each appearance in `region` to the nearest in the template."""
        samples, template = _subsample_region(region), _subsample_region(self.template)
        return float(compute_squared_distances(samples.appearance, template.appearance).min(1).mean())

    def compute_spatial_distance(self, region: ForegroundSuperpixels, time: float) -> float:
        """Return the gap from `region` to the object's last or predicted position, in object sizes."""
        gap = min(compute_gap(region, self.predict(time)[1]), compute_gap(region, self.observation))
        return gap / max(region.size, self.template.size)

    def compute_reid_cost(self, region: ForegroundSuperpixels, spatial_distance: float) -> float:
        """Return a cost that is below 1 if `region`, `spatial_distance` object sizes away, is this object."""
        if not have_similar_area(region, self.template):
            return np.inf
        threshold = _REID_THRESHOLD + _REID_PROXIMITY_BONUS * np.exp(-max(spatial_distance, 0))
        return self.compute_appearance_distance(region) / threshold

    def update_state(self, region: ForegroundSuperpixels, time: float, is_isolated: bool) -> "Track":
        """Return the track after observing it at `region`. `is_isolated` means that no other track competed for it."""
        template, steps = self.predict(time)[1], time - self.time
        visibility = min(1.0, len(region) / len(template))
        if is_isolated and visibility >= _TEMPLATE_DECAY ** abs(time - self.template_time):
            velocity = _VELOCITY_MOMENTUM * self.velocity + (1 - _VELOCITY_MOMENTUM) * np.median(region.flow, 0)
            return Track(region, time, region, time, velocity)
        samples, template_samples = _subsample_region(region), _subsample_region(template)
        nearest = _compute_joint_distances(samples, template_samples, _TEMPLATE_TOLERANCE * template.size).argmin(1)
        residual = (samples.centers - template_samples.centers[nearest]).mean(0)
        template = _translate_region(template, residual * (1 if is_isolated else visibility))
        measured_velocity = (template.centers[0] - self.template.centers[0]) / steps if steps else self.velocity
        velocity = self.velocity + (1 - _VELOCITY_MOMENTUM) * visibility * (measured_velocity - self.velocity)
        return Track(region, time, template, self.template_time, velocity)


def compute_assignment_costs(region: ForegroundSuperpixels, tracks: Sequence[Track], time: float) -> np.ndarray:
    """Return the cost [n, K] of assigning each superpixel to each track, smoothed over similar neighbors."""
    costs = np.stack([track.compute_costs(region, time) for track in tracks], 1)
    rows, neighbors = np.nonzero(compute_squared_distances(region.centers, region.centers) < _FLOW_TOLERANCE**2)
    weights = np.exp(-np.square(region.appearance[rows] - region.appearance[neighbors]).sum(1))[:, None]
    row_starts = np.searchsorted(rows, np.arange(len(region)))
    for _ in range(_SMOOTHING_ITERATIONS):
        costs = np.add.reduceat(weights * costs[neighbors], row_starts) / np.add.reduceat(weights, row_starts)
    return costs


def _translate_region(region: ForegroundSuperpixels, offset: np.ndarray) -> ForegroundSuperpixels:
    return replace(region, centers=region.centers + offset.astype(np.float32))


def _subsample_region(region: ForegroundSuperpixels) -> ForegroundSuperpixels:
    return region if len(region) <= _MAX_SAMPLES else region[np.linspace(0, len(region) - 1, _MAX_SAMPLES).astype(int)]


def _compute_joint_distances(
    first: ForegroundSuperpixels, second: ForegroundSuperpixels, position_scale: float
) -> np.ndarray:
    """Return squared distances [n, m] in appearance and position, where `position_scale` pixels count as 1."""
    features = (np.hstack([region.appearance, region.centers / position_scale]) for region in (first, second))
    return compute_squared_distances(*features)
