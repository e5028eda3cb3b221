"""Descriptor statistics of a whole collection, for whitening and linear discriminants."""

from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

_RIDGE = 10.0
"""In mean eigenvalues. A smaller ridge whitens more strongly, and overfits a few examples more."""


@dataclass(frozen=True)
class FeatureWhitener:
    mean: Tensor
    """float32 [C]."""
    covariance: Tensor
    """float32 [C, C], with the ridge added."""

    @staticmethod
    def fit(descriptors: Tensor) -> "FeatureWhitener":
        """Estimate the statistics from a sample of the collection's unit `descriptors`, float32 [N, C]."""
        covariance = torch.cov(descriptors.T, correction=0)
        covariance.diagonal().add_(_RIDGE * covariance.diagonal().mean() + 1e-6)
        return FeatureWhitener(descriptors.mean(0), covariance)

    @cached_property
    def _whitening_matrix(self) -> Tensor:
        return torch.linalg.cholesky(torch.linalg.inv(self.covariance.double())).float()

    def whiten(self, descriptors: Tensor) -> Tensor:
        """Map `descriptors`, float32 [..., C], to unit vectors whose cosines discount what the collection shares."""
        return F.normalize((descriptors - self.mean) @ self._whitening_matrix, dim=-1)

    def fit_discriminant(self, positives: Tensor, negative_offsets: Tensor | None = None) -> Tensor:
        """Fit the linear discriminant between `positives` and the collection.

        Args:
            positives: Mean descriptors of objects, float32 [n, C].
            negative_offsets: Offsets from `mean`, float32 [m, C]. They join the covariance, so that the discriminant
                suppresses each direction in proportion to its length.

        Returns:
            A direction, float32 [C], scaled so that the offsets of `positives` from `mean` score 1 on average.
        """
        offsets, covariance = positives - self.mean, self.covariance
        if negative_offsets is not None:
            covariance = covariance + negative_offsets.T @ negative_offsets
        direction = torch.linalg.solve_ex(covariance, F.normalize(offsets, dim=1).mean(0))[0]
        return direction / (offsets @ direction).mean().clamp(min=1e-6)
