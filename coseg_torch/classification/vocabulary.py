"""A taxonomy of everyday nouns with their text embeddings, and the zero-shot classifiers built from it.

vocabulary.txt has sections headed `[group]` or `[group/subgroup]`; `[]` has no group. A line holds classes separated
by semicolons, each written `class = synonym: subtype, subtype`. The groups `background` and `part` hold what is not an
object. `python -m coseg_torch.classification.vocabulary` regenerates the embeddings in vocabulary.safetensors.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from functools import cache, cached_property
from itertools import pairwise
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import Tensor

from coseg_torch.features.region_embeddings import RegionEmbeddings, quantize_embeddings

_NOUNS_PATH = Path(__file__).with_suffix(".txt")
_EMBEDDINGS_PATH = Path(__file__).with_suffix(".safetensors")
_LEADING_WORDS = re.compile(r"^(an? (photo|picture|image) of )?((an?|the) )?")


@dataclass(frozen=True)
class VocabularyConfig:
    logit_scale: float = 150.0
    """Logits per unit of cosine between a region and a text."""
    overlap_discount: float = 3.0
    """Logits taken from a competitor that can be true along with the query, such as `woman` for `singer`."""
    min_synonym_similarity: float = 0.95
    exact_synonym_similarity: float = 0.975
    """The text cosines from which a noun counts for a query that is not in the vocabulary, and counts fully."""
    synonym_sharpness: float = 100.0
    """Logits that it loses per unit of cosine below `exact_synonym_similarity`."""


VOCABULARY_CONFIG = VocabularyConfig()


class Level(IntEnum):
    GROUP = 0
    CLASS = 1
    SUBTYPE = 2
    SYNONYM = 3


@dataclass(frozen=True)
class Noun:
    text: str
    level: Level
    parent: int | None
    """The index of the broader noun."""


@dataclass(frozen=True)
class ZeroShotClassifier:
    """Compares regions with the texts that mean a category and with competing ones. It needs no text encoder."""

    text_tokens: Tensor
    """int8 [V, D]: quantized text embeddings."""
    target_weights: Tensor
    """float32 [V] in [0, 1]: each text's weight for the category."""
    competitor_weights: Tensor
    """float32 [V] in [0, 1]: each text's weight against the category."""
    logit_scale: Tensor
    """Scalar."""

    @cached_property
    def _text_embeddings(self) -> Tensor:
        return F.normalize(self.text_tokens.float(), dim=1)

    def compute_margins(self, regions: RegionEmbeddings) -> Tensor:
        """Compute each region's log odds of the category against its competitors, float32 [R].

        Weights with a second axis [V, n] give the margins [R, n] of n categories.
        """
        logits = self.logit_scale * regions.get_embeddings() @ self._text_embeddings.T
        likelihoods = logits.softmax(1)
        return (likelihoods @ self.target_weights).log() - (likelihoods @ self.competitor_weights).log()


def format_prompt(text: str) -> str:
    """Return the caption whose embedding stands for `text`."""
    return f"a photo of a {normalize_text(text)}."


def normalize_text(text: str) -> str:
    """Lowercase `text`, and drop a leading article, final punctuation and underscores."""
    return _LEADING_WORDS.sub("", " ".join(text.lower().replace("_", " ").split())).rstrip(".!?")


def parse_nouns(source: str) -> list[Noun]:
    """Parse the format of vocabulary.txt. A parent comes before its children."""
    nouns: list[Noun] = []
    indices: dict[str, int] = {}

    def add_noun(text: str, level: Level, parent: int | None) -> int:
        if indices.setdefault(text, len(nouns)) == len(nouns):
            nouns.append(Noun(text, level, parent))
        elif level != Level.GROUP:
            raise ValueError(f"the vocabulary lists {text!r} twice")
        return indices[text]

    group: int | None = None
    for line in source.splitlines():
        if line.startswith("["):
            group = None
            for text in filter(None, line.strip("[]").split("/")):
                group = add_noun(text, Level.GROUP, group)
        elif line and not line.startswith("#"):
            for entry in line.split(";"):
                names, _, subtypes = entry.partition(":")
                text, *synonyms = map(str.strip, names.split("="))
                parent = add_noun(text, Level.CLASS, group)
                for synonym in synonyms:
                    add_noun(synonym, Level.SYNONYM, parent)
                for subtype in filter(None, map(str.strip, subtypes.split(","))):
                    add_noun(subtype, Level.SUBTYPE, parent)
    return nouns


class Vocabulary:
    """V nouns, with their quantized text embeddings `text_tokens`, int8 [V, D]."""

    def __init__(self, nouns: list[Noun], text_tokens: Tensor) -> None:
        self.nouns, self.text_tokens, device = nouns, text_tokens, text_tokens.device
        self._indices = {noun.text: index for index, noun in enumerate(nouns)}
        is_a = torch.eye(len(nouns), dtype=torch.bool)
        for index, noun in enumerate(nouns):
            if noun.parent is not None:
                is_a[index] |= is_a[noun.parent]
        self.is_a = is_a.to(device)
        """bool [V, V]: the row's noun is the column's, or is below it."""
        self.levels = torch.tensor([noun.level for noun in nouns], device=device)
        self.is_part = self.is_a[:, self._indices["part"]]
        self.is_background = self.is_a[:, self._indices["background"]]
        """Each bool [V]."""

    def find_noun(self, text: str) -> int | None:
        """Look up `text`, in the singular or a regular plural. A synonym gives the index of its class."""
        text = normalize_text(text)
        for form in (text, text.removesuffix("s"), text.removesuffix("es"), re.sub("ies$", "y", text)):
            if (index := self._indices.get(form)) is not None:
                return self.nouns[index].parent if self.nouns[index].level == Level.SYNONYM else index
        return None

    @cached_property
    def all_nouns_classifier(self) -> ZeroShotClassifier:
        """The classifier with one category for each noun, whose margins are [R, V]."""
        is_a, is_class = self.is_a.float(), (self.levels == Level.CLASS).float()
        is_related = self.is_a | self.is_a.T
        shares_class = (is_a * is_class) @ is_a.T > 0
        is_object = ~self.is_part & ~self.is_background
        overlaps = shares_class | (self.is_part[:, None] & is_object) | (is_object[:, None] & self.is_part)
        return _create_classifier(self.text_tokens, is_a, is_related, overlaps)

    def build_noun_classifier(self, index: int) -> ZeroShotClassifier:
        """Build the classifier of one noun. It accepts the noun's synonyms and subtypes."""
        every = self.all_nouns_classifier
        targets, competitors = every.target_weights[:, index].clone(), every.competitor_weights[:, index].clone()
        return ZeroShotClassifier(self.text_tokens, targets, competitors, every.logit_scale)

    def build_text_classifier(self, text: str, encode_prompt: Callable[[str], Tensor]) -> ZeroShotClassifier:
        """Build the classifier of any `text`.

        Args:
            text: A noun or a description.
            encode_prompt: Maps a caption to its unit embedding, float32 [D]. It is not called for a vocabulary noun.
        """
        if (index := self.find_noun(text)) is not None:
            return self.build_noun_classifier(index)
        embedding = encode_prompt(format_prompt(text))
        similarity = F.normalize(self.text_tokens.float(), dim=1) @ embedding
        words = normalize_text(text).split()
        phrases = [*words, *map(" ".join, pairwise(words))]
        is_mentioned = torch.zeros_like(self.is_part)
        is_mentioned[[index for index in map(self.find_noun, phrases) if index is not None]] = True
        config, is_a = VOCABULARY_CONFIG, self.is_a
        is_synonym = similarity >= torch.where(
            is_mentioned, config.exact_synonym_similarity, config.min_synonym_similarity
        )
        closeness = (config.synonym_sharpness * (similarity - config.exact_synonym_similarity).clamp(max=0)).exp()
        target_weights = (is_a * closeness * is_synonym).amax(1)
        is_named = is_mentioned | is_synonym
        is_related = is_a[:, is_named].any(1) | is_a[is_named].any(0)
        # A mentioned noun competes, so that "red kayak" does not match every kayak.
        is_related &= ~is_mentioned | (target_weights > 0)
        overlaps = is_a[:, is_a[is_named].any(0) & (self.levels == Level.CLASS)].any(1) | is_mentioned | self.is_part
        return _create_classifier(
            torch.cat([self.text_tokens, quantize_embeddings(embedding[None])]),
            F.pad(target_weights, (0, 1), value=1),
            F.pad(is_related, (0, 1), value=True),
            F.pad(overlaps, (0, 1)),
        )


def _create_classifier(
    text_tokens: Tensor, target_weights: Tensor, is_related: Tensor, overlaps: Tensor
) -> ZeroShotClassifier:
    """Texts that are `is_related` to a category do not compete with it, and those that it `overlaps` compete less."""
    competitor_weights = (-VOCABULARY_CONFIG.overlap_discount * overlaps).exp() * ~is_related
    logit_scale = competitor_weights.new_tensor(VOCABULARY_CONFIG.logit_scale)
    return ZeroShotClassifier(text_tokens, target_weights, competitor_weights, logit_scale)


@cache
def load_vocabulary(device: torch.device) -> Vocabulary:
    """Return the packaged vocabulary on `device`."""
    nouns = parse_nouns(_NOUNS_PATH.read_text(encoding="utf-8"))
    return Vocabulary(nouns, load_file(_EMBEDDINGS_PATH)["text_tokens"].to(device))


@torch.inference_mode()
def regenerate_embeddings() -> None:
    """Encode every noun of vocabulary.txt into vocabulary.safetensors."""
    from coseg_torch.models.registry import load_text_encoder
    from coseg_torch.utils.devices import select_device

    prompts = [format_prompt(noun.text) for noun in parse_nouns(_NOUNS_PATH.read_text(encoding="utf-8"))]
    embeddings = load_text_encoder(select_device("auto"), None)(prompts)
    save_file({"text_tokens": quantize_embeddings(embeddings).cpu()}, _EMBEDDINGS_PATH)


if __name__ == "__main__":
    regenerate_embeddings()
