"""Instance tracking: splits one category's masks into objects and associates them through a video."""

from coseg_torch.tracking.instance_prompts import InstancePrompt
from coseg_torch.tracking.instances import InstanceTracker

__all__ = ["InstancePrompt", "InstanceTracker"]
