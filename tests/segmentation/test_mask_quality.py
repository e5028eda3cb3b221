from dataclasses import replace

import numpy as np

from coseg_torch.segmentation.mask_quality import QualityEvidence, estimate_track_ious
from tests.fakes import make_disc, make_rectangle

LARGE, SMALL = make_disc(110, 120, 70), make_disc(270, 60, 8)
SCORES = (LARGE | SMALL).astype(np.float32)
EVIDENCE = QualityEvidence(0.95, 0.9, SCORES, SCORES)


def estimate_iou(mask, evidence=EVIDENCE):
    return estimate_track_ious(mask.astype(np.int32), evidence)[1]


def test_good_small_mask_outranks_half_an_object():
    assert 1 > estimate_iou(SMALL) > estimate_iou(LARGE & make_rectangle(0, 0, 110, 240)) > estimate_iou(~LARGE) > 0


def test_uncertain_presence_lowers_the_estimate():
    assert estimate_iou(LARGE, replace(EVIDENCE, presence=0.55)) < estimate_iou(LARGE)


def test_every_track_gets_an_estimate_even_below_the_scores_resolution():
    track_map = (5 * LARGE).repeat(4, 0).repeat(4, 1).astype(np.int32)
    track_map[0, 0] = 300
    estimates = estimate_track_ious(track_map, EVIDENCE)
    assert list(estimates) == [5, 300] and 0 < estimates[300] < estimates[5]
    assert estimate_track_ious(0 * track_map, EVIDENCE) == {}
