"""`coseg review`: a local web page to label frames, start runs and check the masks. See docs/review.md."""

from coseg_torch.web.server import serve

__all__ = ["serve"]
