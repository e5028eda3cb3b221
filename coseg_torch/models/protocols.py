"""The interfaces through which the other packages use the networks."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor


class ImageEncoder(Protocol):
    """Computes a descriptor and an objectness for each square patch of an image. Calls must be thread-safe."""

    patch_size: int
    """The side of a patch, in pixels."""

    def __call__(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Encode a batch of images.

        Args:
            images: RGB, uint8 [B, H, W, 3]. H and W are multiples of `patch_size`.

        Returns:
            L2-normalized descriptors, float32 [B, num_patches, C], and non-negative objectness that sums to 1 per
            image, float32 [B, num_patches]. Patches are in row-major order.
        """


class FlowEstimator(Protocol):
    """Computes dense optical flow. Calls must be thread-safe."""

    def __call__(self, images: Tensor, sources: Sequence[int], targets: Sequence[int]) -> Tensor:
        """Estimate the flow of P frame pairs. Pass all pairs in one call, so that each frame is encoded once.

        Args:
            images: RGB, uint8 [T, H, W, 3]. H and W are at least 32.
            sources: P indices into `images`.
            targets: P indices into `images`.

        Returns:
            The (x, y) displacement from each source to its target in pixels, float32 [P, H, W, 2].
        """


class SemanticImageEncoder(Protocol):
    """Embeds the patches of an image in the space of a `TextEncoder`. Calls must be thread-safe."""

    image_size: int
    """The side of the square input, in pixels."""

    def __call__(self, images: Tensor) -> Tensor:
        """Encode RGB `images`, uint8 [B, image_size, image_size, 3], as unnormalized float32 [B, rows, columns, D]."""


class TextEncoder(Protocol):
    """Embeds texts in the space of a `SemanticImageEncoder`."""

    def __call__(self, texts: Sequence[str]) -> Tensor:
        """Encode `texts` as unit embeddings, float32 [num_texts, D]."""


class MaskPredictor(Protocol):
    """Proposes object masks for point and box prompts. Calls must be thread-safe."""

    image_size: int
    """The side of the square input image, in pixels."""
    mask_size: int
    """The side of the square output masks, in pixels."""

    def encode_image(self, image: Tensor) -> Sequence[Tensor]:
        """Compute the embedding of an RGB `image`, uint8 [image_size, image_size, 3]."""

    def predict_masks(self, embedding: Sequence[Tensor], points: Tensor, point_types: Tensor) -> tuple[Tensor, Tensor]:
        """Propose masks for P prompts of N points each.

        Args:
            embedding: From `encode_image`.
            points: x and y as fractions of the image, float32 [P, N, 2].
            point_types: int64 [P, N]: 0 background, 1 foreground, 2 and 3 a box's corners, -1 padding.

        Returns:
            The logits of M proposals, float32 [M, mask_size, mask_size], and their predicted IoUs, float32 [M].
        """
