import cv2
import numpy as np
import pytest
from pycocotools.mask import decode, frPyObjects, merge

from coseg_torch.results import jaccard
from coseg_torch.results.exports.polygons import trace_center_polygon, trace_edge_polygons

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:pycocotools")


def iter_random_masks():
    """Blobs with holes and many pieces, at several scales; thin lines; single pixels; a whole frame."""
    rng = np.random.default_rng(0)
    for cells in (2, 3, 4, 6, 12, 30):
        for level in (0.3, 0.5, 0.7):
            noise = cv2.resize(rng.random((cells, cells)), (400, 300), interpolation=cv2.INTER_CUBIC)
            yield noise > np.quantile(noise, level)
    yield from (np.eye(9, dtype=bool), np.ones((1, 1), bool), np.ones((7, 5), bool))


def test_polygons_reproduce_masks():
    for mask in iter_random_masks():
        rles = frPyObjects([polygon.ravel().tolist() for polygon in trace_edge_polygons(mask)], *mask.shape)
        assert jaccard(decode(merge(rles)) > 0, mask) >= 0.98
        polygon = trace_center_polygon(mask)
        assert (
            len(polygon) >= 3 and jaccard(cv2.fillPoly(np.zeros(mask.shape, np.uint8), [polygon], 1) > 0, mask) >= 0.95
        )


def test_coco_has_a_polygon_for_each_component():
    mask = np.zeros((60, 100), bool)
    mask[5:50, 5:40] = mask[10:55, 60:95] = True
    mask[20:30, 15:25] = False
    assert len(trace_edge_polygons(mask)) == 2
