"""Pinned sources of pretrained weights. registry.py lists the weights that the package uses."""

import os
import sys
from dataclasses import dataclass
from pathlib import Path


def _announce_download(name: str, byte_count: float) -> None:
    size = f"{byte_count / 1e9:.1f} GB" if byte_count >= 1e9 else f"{max(1, byte_count / 1e6):.0f} MB"
    print(f"Downloading {name} ({size}). Later runs use the cached copy.", file=sys.stderr, flush=True)


@dataclass(frozen=True)
class HubWeights:
    """Files on Hugging Face, pinned to a commit."""

    repository: str
    revision: str
    files: tuple[str, ...]
    fallback_advice: str
    """The best options that do not need these weights. It completes "use ..." in the error message."""

    def fetch_files(self) -> Path:
        """Return the cache directory that holds `files`. Missing ones are announced with their size, and downloaded."""
        import huggingface_hub as hub

        paths = {file: hub.try_to_load_from_cache(self.repository, file, revision=self.revision) for file in self.files}
        if missing := [file for file, path in paths.items() if not isinstance(path, str)]:
            urls = [hub.hf_hub_url(self.repository, file, revision=self.revision) for file in missing]
            byte_count = sum(hub.get_hf_file_metadata(url).size or 0 for url in urls)
            _announce_download(f"{self.repository} from Hugging Face", byte_count)
            paths |= {file: hub.hf_hub_download(self.repository, file, revision=self.revision) for file in missing}
        return Path(str(paths[self.files[0]])).parent


@dataclass(frozen=True)
class TorchvisionWeights:
    """A torchvision checkpoint, pinned by the hash in its URL and cached as safetensors."""

    name: str
    version: str
    fallback_advice: str
    """See `HubWeights`."""
    files: tuple[str, ...] = ("model.safetensors",)

    def fetch_files(self) -> Path:
        """Return the cache directory that holds `files`, downloading and converting the checkpoint on first use."""
        import torch
        from safetensors.torch import save_file

        path = Path(torch.hub.get_dir(), "coseg", f"{self.name}-{self.version}", self.files[0])
        if not path.is_file():
            from torchvision.models import get_model_weights

            weights = get_model_weights(self.name)[self.version]
            _announce_download(f"{self.name} from torchvision", weights.meta["_file_size"] * 2**20)
            state = weights.get_state_dict(check_hash=True, weights_only=True)
            path.parent.mkdir(parents=True, exist_ok=True)
            temporary_path = path.with_suffix(f".{os.getpid()}")
            save_file({key: value.clone() for key, value in state.items()}, temporary_path)
            temporary_path.replace(path)
        return path.parent
