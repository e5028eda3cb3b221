"""RAFT (Teed and Deng, 2020) on torchvision's layers, with encoding separated so that each frame is encoded once."""

from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor, nn

from coseg_torch.utils.image_ops import make_pixel_grid
from coseg_torch.utils.tensor_ops import get_half_dtype, upload_array

STRIDE = 8
"""The encoders' output stride, in pixels."""
_MIN_IMAGE_SIZE = 128
"""torchvision's minimum side in pixels. Smaller images are padded to it."""
_UPDATE_COUNT = 8
"""Iterations of the recurrent unit. Each costs the same, and later ones change little between adjacent frames."""


class RaftNetwork:
    """RAFT-small or RAFT-large from `directory`/model.safetensors. It is stateless, so threads can share it."""

    def __init__(self, directory: Path, device: torch.device, large: bool) -> None:
        from torchvision.models.optical_flow import raft_large, raft_small

        self.layers = (raft_large if large else raft_small)().eval().requires_grad_(False)
        self.layers.load_state_dict(load_file(directory / "model.safetensors"))
        self.dtype = get_half_dtype(device)
        for layer in self.layers.to(device).modules():
            if isinstance(layer, nn.Conv2d):  # cast once; autocast would cast the weights in every call
                layer.to(self.dtype)

    def encode(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the feature map and the context map, each [T, C, h, w], of uint8 `images` [T, H, W, 3]."""
        height, width = images.shape[1:3]
        right, bottom = (max(_MIN_IMAGE_SIZE - side, -side % STRIDE) for side in (width, height))
        inputs = F.pad(images.permute(0, 3, 1, 2) / 127.5 - 1, (0, right, 0, bottom), "replicate").to(self.dtype)
        return self.layers.feature_encoder(inputs), self.layers.context_encoder(inputs)

    def predict_flow(self, source: Tensor, target: Tensor, context: Tensor) -> Tensor:
        """Return float32 flow [P, 2, H, W] at the padded size, from two feature maps and the source's context map."""
        from torchvision.models.optical_flow._utils import upsample_flow

        layers, (pair_count, _, height, width) = self.layers, source.shape
        level_count, radius = layers.corr_block.num_levels, layers.corr_block.radius
        pyramid = _CorrelationPyramid(source.float(), target.float(), level_count, radius)
        hidden_size = layers.update_block.hidden_state_size
        hidden, context = context[:, :hidden_size].tanh(), context[:, hidden_size:].relu()
        flow = torch.zeros(pair_count, 2, height, width, device=source.device)
        for _ in range(_UPDATE_COUNT):
            correlations = pyramid.sample_correlations(flow).to(self.dtype)
            hidden, delta = layers.update_block(hidden, context, correlations, flow.to(self.dtype))
            flow = flow + delta
        return upsample_flow(flow, None if layers.mask_predictor is None else layers.mask_predictor(hidden).float())


class _CorrelationPyramid:
    """The correlation of every source cell with the target at several scales (Sec. 3.2 of the RAFT paper)."""

    def __init__(self, source: Tensor, target: Tensor, level_count: int, radius: int) -> None:
        _, channel_count, height, width = source.shape
        queries = source.flatten(2).mT / channel_count**0.5
        # Correlation is linear, so pooling the target equals pooling the far larger volume.
        levels = [target, *(F.avg_pool2d(target, 2**index) for index in range(1, level_count))]
        self._volumes = [(queries @ level.flatten(2)).view(-1, 1, *level.shape[2:]) for level in levels]
        self._cell_grid = make_pixel_grid(height, width, source.device)
        sizes = np.array([(level.shape[3], level.shape[2]) for level in levels]).reshape(-1, 1, 1, 1, 2)
        deltas = np.arange(-radius, radius + 1)
        window = np.stack(np.meshgrid(deltas, deltas, indexing="ij"), -1)
        scale = 2 / sizes / 2 ** np.arange(level_count).reshape(-1, 1, 1, 1, 1)
        self._offset, self._scale = (
            upload_array(values.astype(np.float32), source.device) for values in ((2 * window + 1) / sizes - 1, scale)
        )

    def sample_correlations(self, flow: Tensor) -> Tensor:
        """Return the correlations [P, C, h, w] in a window around each cell displaced by `flow` [P, 2, h, w]."""
        positions = self._cell_grid + flow.permute(0, 2, 3, 1)
        grids = torch.addcmul(self._offset, positions.reshape(-1, 1, 1, 2), self._scale)
        # Each cell is a batch item, and align_corners=True would dispatch to cuDNN, which rejects large batches.
        samples = [F.grid_sample(*pair, align_corners=False) for pair in zip(self._volumes, grids, strict=True)]
        return torch.cat(samples, 1).view(*positions.shape[:3], -1).permute(0, 3, 1, 2)
