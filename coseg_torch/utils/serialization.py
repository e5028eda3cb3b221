"""Nested dataclasses and tuples of tensors: conversion to and from flat dictionaries, and device transfer."""

from collections.abc import Mapping
from dataclasses import fields, is_dataclass, replace
from functools import cache
from itertools import count, takewhile
from types import UnionType
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

import torch
from torch import Tensor

Value = TypeVar("Value")
_get_cached_type_hints = cache(get_type_hints)


def flatten_tensors(value: Any, prefix: str = "") -> dict[str, Tensor]:
    """Return every tensor in `value`, keyed by its dotted path of field names and tuple indices. None is omitted."""
    if isinstance(value, Tensor):
        return {prefix: value}
    if value is None:
        return {}
    children = ((f.name, getattr(value, f.name)) for f in fields(value)) if is_dataclass(value) else enumerate(value)
    return {
        path: tensor
        for key, child in children
        for path, tensor in flatten_tensors(child, _join_path(prefix, key)).items()
    }


def unflatten_tensors(value_type: Any, tensors: Mapping[str, Tensor], prefix: str = "") -> Any:
    """Invert `flatten_tensors`.

    Args:
        value_type: `Tensor`, or a dataclass, `tuple[X, ...]` or `X | None` of such types.
        tensors: Tensors by dotted path.
        prefix: The path of the value within `tensors`.

    Raises:
        KeyError: A required tensor is missing.
    """
    if value_type is Tensor:
        return tensors[prefix]

    def has_path(path: str) -> bool:
        return any(f"{key}.".startswith(f"{path}.") for key in tensors)

    if get_origin(value_type) is UnionType:
        return unflatten_tensors(get_args(value_type)[0], tensors, prefix) if has_path(prefix) else None
    if get_origin(value_type) is tuple:
        paths = takewhile(has_path, (_join_path(prefix, index) for index in count()))
        return tuple(unflatten_tensors(get_args(value_type)[0], tensors, path) for path in paths)
    hints = _get_cached_type_hints(value_type)
    return value_type(**{key: unflatten_tensors(hint, tensors, _join_path(prefix, key)) for key, hint in hints.items()})


def move_to_device(value: Value, device: torch.device) -> Value:
    """Return `value` with its tensors on `device`, recursing into lists, tuples and dataclasses only."""
    result: Any = value
    if isinstance(result, Tensor):
        result = result.to(device)
    elif isinstance(result, list | tuple):
        result = type(result)(move_to_device(child, device) for child in result)
    elif is_dataclass(result):
        children = {field.name: move_to_device(getattr(result, field.name), device) for field in fields(result)}
        result = replace(result, **children)  # type: ignore[type-var]
    return result


def _join_path(prefix: str, key: object) -> str:
    return f"{prefix}.{key}" if prefix else str(key)
