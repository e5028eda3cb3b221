"""`model.safetensors`: the tensors of a trained model, with a JSON header that holds its settings."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from itertools import count, takewhile
from pathlib import Path
from types import UnionType
from typing import Any, get_args, get_origin, get_type_hints

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from coseg_torch.annotations.label import DEFAULT_CATEGORY
from coseg_torch.classification.category_model import (
    CATEGORY_MODEL_CONFIG,
    Category,
    CategoryModel,
    Exemplar,
    PatchClassifier,
    Prototypes,
)
from coseg_torch.classification.mil_boost import Booster
from coseg_torch.classification.presence import PRESENCE_CONFIG
from coseg_torch.classification.training import PatchTargets, UnlabeledFrames, sample_descriptors, train_category
from coseg_torch.classification.whitening import FeatureWhitener
from coseg_torch.errors import InputError
from coseg_torch.features.patch_features import PatchFeatureMap, quantize_features
from coseg_torch.settings import Settings

FORMAT_NAME = "coseg-model"
FORMAT_VERSION = 3
_HEADER_KEY = "coseg"


@dataclass(frozen=True)
class Version1Model:
    """The prototypes of a format 1 model. Its classifiers scored the salient region only, and are not loaded."""

    foreground: Prototypes
    background: Prototypes


_STORED_KEYS: dict[type, dict[str, str]] = {
    CategoryModel: {"categories": "categories", "presence_config": "presence"},
    Category: {
        "classifier": "classifier",
        "label_memory": "label_memory",
        "object_descriptors": "kinds",
        "threshold": "threshold",
        "uses_saliency": "salient",
        "context_layers": "layers",
        "exemplars": "exemplars",
        "name": "name",
    },
    PatchClassifier: {
        "mean": "mean",
        "direction": "direction",
        "foreground": "object",
        "background": "other",
        "booster": "booster",
        "calibration": "scale",
        "config": "config",
    },
    Prototypes: {"descriptors": "descriptors", "fold_ids": "video"},
    Booster: {"feature_indices": "feature", "thresholds": "threshold", "step_sizes": "step"},
    Exemplar: {"tokens": "tokens", "coverage": "coverage", "source_id": "video", "is_exact": "exact"},
    Version1Model: {"foreground": "object", "background": "other"},
}
"""The file format: the stored key of each field, for the classes in which some differ from the field's name.

A tensor's name is the dotted path of these keys and of tuple indices, such as `categories.0.classifier.object.video`.
A number is a float64 scalar, a string is UTF-8 bytes, and None is omitted.
"""


@dataclass(frozen=True)
class Checkpoint:
    """A loaded model file."""

    model: CategoryModel | Version1Model
    category_names: tuple[str, ...]
    preset: str
    descriptors: str
    checksum: str


def _get_stored_keys(value_type: type) -> dict[str, str]:
    return _STORED_KEYS.get(value_type) or {field.name: field.name for field in fields(value_type)}


def _iter_named_tensors(value: Any, path: str = "") -> Iterator[tuple[str, Tensor]]:
    prefix = path and f"{path}."
    if isinstance(value, Tensor):
        yield path, value
    elif isinstance(value, str):
        yield path, torch.tensor(list(value.encode()), dtype=torch.uint8)
    elif isinstance(value, int | float):
        yield path, torch.tensor(value, dtype=torch.float64)
    elif isinstance(value, tuple):
        for index, item in enumerate(value):
            yield from _iter_named_tensors(item, f"{prefix}{index}")
    elif value is not None:
        for field_name, key in _get_stored_keys(type(value)).items():
            yield from _iter_named_tensors(getattr(value, field_name), f"{prefix}{key}")


def _build_value(value_type: Any, tensors: Mapping[str, Tensor], path: str = "") -> Any:
    """Invert `_iter_named_tensors`. Raises `KeyError` if a tensor is missing."""
    prefix = path and f"{path}."

    def is_stored(item_path: str) -> bool:
        return any(f"{name}.".startswith(f"{item_path}.") for name in tensors)

    if value_type is Tensor:
        return tensors[path]
    if value_type is str:
        return tensors[path].numpy().tobytes().decode()
    if value_type in (int, float):
        return value_type(tensors[path])
    if get_origin(value_type) is UnionType:
        return _build_value(get_args(value_type)[0], tensors, path) if is_stored(path) else None
    if get_origin(value_type) is tuple:
        item_paths = takewhile(is_stored, (f"{prefix}{index}" for index in count()))
        return tuple(_build_value(get_args(value_type)[0], tensors, item_path) for item_path in item_paths)
    types, keys = get_type_hints(value_type), _get_stored_keys(value_type)
    return value_type(**{name: _build_value(types[name], tensors, f"{prefix}{key}") for name, key in keys.items()})


def _migrate_version2_tensors(tensors: Mapping[str, Tensor], category_count: int) -> dict[str, Tensor]:
    """Format 2 stored no configuration, and kept the labeled candidates among unlabeled ones, with a weight of -1."""
    migrated = {**tensors, **dict(_iter_named_tensors(PRESENCE_CONFIG, "presence"))}
    for path in (f"categories.{index}" for index in range(category_count)):
        is_labeled = tensors[f"{path}.precedents.weight"] < 0
        migrated[f"{path}.label_memory.descriptors"] = tensors[f"{path}.precedents.regions"][is_labeled]
        migrated[f"{path}.label_memory.is_present"] = tensors[f"{path}.precedents.strength"][is_labeled] > 0.5
        migrated.update(_iter_named_tensors(CATEGORY_MODEL_CONFIG, f"{path}.classifier.config"))
    return migrated


def _compute_checksum(tensors: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for name in sorted(tensors):
        digest.update(f"{name} {tuple(tensors[name].shape)}".encode() + tensors[name].numpy().tobytes())
    return digest.hexdigest()


def save_checkpoint(path: Path, model: CategoryModel, category_names: Sequence[str], settings: Settings) -> None:
    """Write `model`, which must be on the CPU, with one name per category and the settings that trained it."""
    tensors = {name: tensor.clone().contiguous() for name, tensor in _iter_named_tensors(model)}
    header = {
        "format": FORMAT_NAME,
        "version": FORMAT_VERSION,
        "checksum": _compute_checksum(tensors),
        "settings": asdict(settings),
        "categories": list(category_names),
    }
    path.write_bytes(save(tensors, {_HEADER_KEY: json.dumps(header)}))


def load_checkpoint(path: Path) -> Checkpoint:
    """Read a model file of any format version onto the CPU.

    Raises:
        InputError: If the file is damaged, is not a coseg model, or has a newer format version.
    """
    try:
        with safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {}).get(_HEADER_KEY, "{}"))
            if header.get("format") != FORMAT_NAME:
                raise InputError(f"{path}: not a coseg model; `coseg run` writes one as model.safetensors")
            if header["version"] > FORMAT_VERSION:
                raise InputError(
                    f"{path}: model format {header['version']} is newer than this release reads; upgrade coseg-torch"
                )
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a dictionary)
        if _compute_checksum(tensors) != header["checksum"]:
            raise InputError(f"{path}: the model is damaged (its checksum does not match)")
        settings, is_version1 = header["settings"], header["version"] == 1
        if header["version"] == 2:
            tensors = _migrate_version2_tensors(tensors, len(header["categories"]))
        return Checkpoint(
            _build_value(Version1Model if is_version1 else CategoryModel, tensors),
            (DEFAULT_CATEGORY,) if is_version1 else tuple(map(str, header["categories"])),
            settings["preset"],
            settings["features"]["descriptors"],
            header["checksum"],
        )
    except InputError:
        raise
    except (SafetensorError, OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path}: damaged, or not a coseg model ({error})") from error


def migrate_version1_model(
    model: Version1Model, unlabeled: Sequence[UnlabeledFrames], settings: Settings
) -> CategoryModel:
    """Retrain the category from its prototypes, against `unlabeled` frames of the videos that it is applied to."""
    targets, negatives = [], model.background.descriptors
    for source_id in model.foreground.fold_ids.unique().tolist():
        positives = model.foreground.descriptors[model.foreground.fold_ids == source_id]
        foreground = (torch.arange(len(positives) + len(negatives), device=positives.device) < len(positives)).float()
        tokens = quantize_features(torch.cat([positives, negatives]))[None, None]
        feature_map = PatchFeatureMap(tokens, torch.ones_like(foreground)[None, None], positives[:1, :4])
        targets.append(PatchTargets(feature_map, source_id, foreground, 1 - foreground, True))
    descriptors = torch.cat([sample_descriptors(unlabeled, 10 * len(negatives)), negatives.repeat(10, 1)])
    whitener = FeatureWhitener.fit(descriptors)
    return CategoryModel((train_category(targets, unlabeled, whitener, True, settings.loop, settings.seed),))
