import torch

from coseg_torch.utils.image_ops import box_filter


def test_box_filter_ignores_pixels_outside_the_image():
    values = torch.rand(1, 1, 5, 9, generator=torch.Generator().manual_seed(0))
    expected = [[values[0, 0, max(0, y - 3) : y + 4, max(0, x - 3) : x + 4].mean() for x in range(9)] for y in range(5)]
    torch.testing.assert_close(box_filter(values, 3)[0, 0], torch.tensor(expected))
