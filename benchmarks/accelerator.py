"""A fake accelerator, which computes on the CPU but rejects operations that mix devices, as CUDA does."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

FAKE_DEVICE = torch.device("cpu", 1)


def is_on_device(tensor: object) -> bool:
    return getattr(tensor, "on_fake_device", False)


class FakeAccelerator(TorchFunctionMode):
    operation_count = 0

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, function.__name__
        if function == torch.Tensor.device.__get__ and is_on_device(args[0]):
            return FAKE_DEVICE
        if function == torch.Tensor.data.__set__:  # how a module moves its parameters
            args[0].on_fake_device = is_on_device(args[1])
        if name == "_has_compatible_shallow_copy_type":
            return function(*args)
        leaves = tree_leaves((args, kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        uses_device = any(map(is_on_device, tensors))
        if name in ("__getitem__", "__setitem__") and is_on_device(args[0]):
            tensors = [leaf for leaf in args[2:] if isinstance(leaf, torch.Tensor)]  # indices may be on the host
        assert not uses_device or all(is_on_device(tensor) or tensor.ndim == 0 for tensor in tensors), (
            f"{name} mixes devices"
        )
        assert not uses_device or name not in ("numpy", "__array__"), "NumPy needs a tensor on the host"
        target = next((leaf for leaf in leaves if isinstance(leaf, torch.device)), "cpu" if name == "cpu" else None)
        result = function(*args, **kwargs)
        if target is not None and isinstance(result, torch.Tensor):
            uses_device, result = target == FAKE_DEVICE, result.clone()
        for leaf in tree_leaves(result):
            if isinstance(leaf, torch.Tensor):
                leaf.on_fake_device = uses_device
        self.operation_count += uses_device
        return result
