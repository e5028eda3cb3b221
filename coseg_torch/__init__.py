"""Find and segment a category in many videos or photos, from its name or a few labels."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from coseg_torch.errors import CosegError, InputError

if TYPE_CHECKING:
    from coseg_torch.annotations import Label
    from coseg_torch.api import apply, cosegment_photos, discover, search
    from coseg_torch.results import Result, evaluate, export

__all__ = [
    "CosegError",
    "InputError",
    "Label",
    "Result",
    "apply",
    "cosegment_photos",
    "discover",
    "evaluate",
    "export",
    "search",
]
_SUBMODULES = {"Label": "annotations", "Result": "results", "evaluate": "results", "export": "results"}


def __getattr__(name: str) -> Any:
    """Import public names lazily, which keeps `coseg --help` fast."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"coseg_torch.{_SUBMODULES.get(name, 'api')}"), name)


def __dir__() -> list[str]:
    return __all__
