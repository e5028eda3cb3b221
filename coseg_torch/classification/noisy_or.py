"""Noisy-OR bags in log space. The last axis holds a bag's instances; a margin of -inf pads a short bag."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

BAG_SIZE = 4
"""Instances in a bag. One positive instance satisfies a bag, so a whole-object bag would train on one part only."""
NEUTRAL_MARGIN = -math.log(BAG_SIZE)
"""The instance margin at which a bag is about equally likely to be positive and negative."""


def compute_bag_evidence(margins: Tensor) -> Tensor:
    """Eq. 6 and 9 as -log(1 - q): the sum of softplus of `margins` [..., K]. Unlike a product, it cannot saturate."""
    return F.softplus(margins).sum(-1).clamp(min=1e-30)


def compute_log_likelihood(margins: Tensor, is_positive: Tensor) -> Tensor:
    """Compute log L(H) [...] of `margins` [..., B, K] under the bag labels `is_positive`, bool [B]."""
    evidence = compute_bag_evidence(margins)
    return torch.where(is_positive, torch.log(-torch.expm1(-evidence)), -evidence).sum(-1)


def compute_instance_weights(margins: Tensor, is_positive: Tensor) -> Tensor:
    """Alg. 1 j: the gradient [B, K] of the log-likelihood, (l - q) / q times the instance's probability."""
    return torch.where(is_positive, 1 / torch.expm1(compute_bag_evidence(margins)), -1)[..., None] * margins.sigmoid()
