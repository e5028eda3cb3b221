import pytest
import torch

from coseg_torch.photos.parts import compute_crop_box


@pytest.mark.parametrize("seed", range(20))
def test_crop_box_contains_the_object_and_stays_inside_the_photo(seed):
    bounds = torch.randint(0, 100, (2, 2), generator=torch.Generator().manual_seed(seed)).sort(1).values
    (top, bottom), (left, right) = bounds.tolist()
    weight = torch.zeros(100, 100)
    weight[top : bottom + 1, left : right + 1] = 1
    box = [100 * side for side in compute_crop_box(weight)]
    assert 0 <= box[0] <= left and 0 <= box[1] <= top and right + 1 <= box[2] <= 100 and bottom + 1 <= box[3] <= 100
