"""Seed propagation for one category in one group of photos: outward from the labels until no more photos match."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from coseg_torch.classification.category_model import Exemplar
from coseg_torch.classification.frame_labels import FrameLabel
from coseg_torch.classification.presence import MAX_LOGIT
from coseg_torch.features.patch_features import Box, PatchFeatureMap
from coseg_torch.photos.inference import infer_part_logits, suppress_weak_components
from coseg_torch.photos.matching import build_overlap_graph
from coseg_torch.photos.parts import PhotoFeatures
from coseg_torch.photos.potentials import TargetCategory, compute_cue_logits, compute_potentials, localize_category
from coseg_torch.photos.seeds import Seed, normalize_tokens
from coseg_torch.utils.timing import time_stage

_NEGATIVE_SIMILARITY = 0.85
"""A patch with this cosine similarity to a patch under a negative label is also a negative."""

CropLoader = Callable[[dict[int, Box]], Iterable[tuple[int, PhotoFeatures]]]
"""Returns the features of one crop per photo, by photo index."""


@dataclass(frozen=True)
class TargetPhoto:
    """A photo before it is cropped."""

    full_features: PatchFeatureMap
    source_id: int
    labels: Sequence[FrameLabel] = ()
    """Its labels of the category."""

    @property
    def is_present(self) -> bool:
        return any(label.present for label in self.labels)

    @property
    def is_absent(self) -> bool:
        return not self.is_present and any(label.kind == "frame" for label in self.labels)

    @property
    def has_mask(self) -> bool:
        return any(label.present and label.kind == "mask" for label in self.labels)

    def make_negative_exemplar(self) -> Exemplar:
        """Return all patches of an absent photo, or else those under negative labels and those similar to them."""
        tokens = self.full_features.tokens.flatten(0, 2)
        if not self.is_absent:
            negatives = [label for label in self.labels if not label.present and label.mask is not None]
            coverage = torch.stack([label.to_patch_coverage(self.full_features.grid) for label in negatives]).amax(0)
            descriptors = normalize_tokens(tokens)
            tokens = tokens[(descriptors @ descriptors[coverage > 0.5].T).amax(1) > _NEGATIVE_SIMILARITY]
        return self.make_exemplar(tokens, torch.zeros_like(tokens[:, 0], dtype=torch.float32))

    def make_exemplar(self, tokens: Tensor, coverage: Tensor) -> Exemplar:
        source_id, is_exact = (torch.tensor(value, device=tokens.device) for value in (self.source_id, self.has_mask))
        return Exemplar(tokens, coverage, source_id, is_exact)


@dataclass(frozen=True)
class RegionProposal:
    """A photo's best region, which may or may not be the category."""

    photo: PhotoFeatures
    score: Tensor
    """[S]: the parts' logits, positive exactly on the region."""
    coverage: Tensor
    """[patches]: the fraction of each patch that the region covers."""
    embedding: Tensor
    """[C]: the region's normalized mean descriptor, or zeros if it is empty."""
    presence_logit: float
    """The logit that the region is the category."""


class SeedPropagation:
    """Segments one category in a group of photos. Confident results become seeds for the remaining photos.

    Args:
        photos: The photos, by non-negative index.
        target: The category.
        load_crops: Supplies crop features. Each propagation step determines the next step's boxes.
    """

    def __init__(self, photos: Mapping[int, TargetPhoto], target: TargetCategory, load_crops: CropLoader) -> None:
        self.photos = {index: photo for index, photo in photos.items() if not photo.is_absent}
        self.target, self.config, self._load_crops = target, target.config, load_crops
        self.model_logits = {
            index: target.compute_presence_logit(photo.full_features) for index, photo in self.photos.items()
        }
        """The category model's presence logits, before any propagation."""
        labeled_ids = {photo.source_id for photo in photos.values() if photo.is_present or photo.is_absent}
        self.seeds = {
            -1 - index: Seed.fit(exemplar.tokens, exemplar.coverage, 0, bool(exemplar.is_exact))
            for index, exemplar in enumerate(target.category.exemplars)
            if int(exemplar.source_id) not in labeled_ids and exemplar.coverage.any()
        }
        """By photo index. The model's exemplars have negative indices."""
        negative_tokens = [exemplar.tokens for exemplar in target.category.exemplars if not exemplar.coverage.any()]
        self.negative_seeds = [Seed.from_negatives(torch.cat(negative_tokens))] if negative_tokens else []
        self.proposals: dict[int, RegionProposal] = {}
        self._retry_similarities: dict[int, float] = {}

    def compute_exemplars(self) -> list[Exemplar]:
        """Segment the photos that are labeled present, and return an exemplar of each."""
        self._segment_labeled_photos()
        return [
            self.photos[index].make_exemplar(proposal.photo.get_tokens(), proposal.coverage)
            for index, proposal in self.proposals.items()
        ]

    def run(self, rounds: int) -> dict[int, RegionProposal]:
        """Propagate the seeds until no new photo becomes one.

        Args:
            rounds: At least 1. Each round after the first segments all reached photos again with the final seeds.

        Returns:
            The proposal of each photo that was reached, by index.
        """
        self._segment_labeled_photos()
        frontier, depth = list(self.seeds.values()), 1
        while frontier or depth == 1:
            with time_stage("matches"):
                candidates = self._find_candidates(frontier)
            self._segment_jointly(self._crop_photos(candidates), candidates)
            confident = [i for i in candidates if self.proposals[i].presence_logit > self.config.min_seed_logit]
            frontier = self._promote_to_seeds(confident, depth)
            depth += 1
        for round_index in range(1, rounds):
            if round_index > 1:
                for index, seed in list(self.seeds.items()):
                    self._promote_to_seeds([index] if index >= 0 else [], seed.depth)
            candidates = {
                index: self._select_seeds_for_region(index, proposal.embedding)
                for index, proposal in self.proposals.items()
                if proposal.presence_logit > self.config.min_refinement_logit and not self.photos[index].has_mask
            }
            self._segment_jointly({index: self.proposals[index].photo for index in candidates}, candidates)
        return self.proposals

    def _segment_labeled_photos(self) -> None:
        """Make seeds of the mask labels unchanged, then use them to segment and promote the other labeled photos."""
        for index, crop in self._crop_photos({i: [] for i, photo in self.photos.items() if photo.has_mask}).items():
            labels = [label for label in crop.crop_labels(self.photos[index].labels) if label.kind == "mask"]
            mask = torch.stack([label.mask for label in labels if label.present and label.mask is not None]).any(0)
            foreground = FrameLabel(True, "mask", mask).to_superpixel_mask(crop.superpixels)
            logits = torch.where(foreground, MAX_LOGIT, -MAX_LOGIT)
            self._store_proposal(index, crop, logits, crop.pool_pixels_to_patches(mask[None].float()), [])
        self._promote_to_seeds(list(self.proposals), 0)
        indices = [index for index, photo in self.photos.items() if photo.is_present and not photo.has_mask]
        candidates = {index: self._find_nearest_seeds(index, list(self.seeds.values()))[1] for index in indices}
        self._segment_jointly(self._crop_photos(candidates), candidates)
        self._promote_to_seeds(indices, 0)

    def _find_nearest_seeds(self, index: int, seeds: list[Seed]) -> tuple[float, list[Seed]]:
        """Return the highest similarity between a photo's patches and a seed's foreground, and the nearest seeds."""
        if not seeds:
            return -1.0, []
        descriptors = self.photos[index].full_features.get_descriptors()
        similarities = (torch.stack([seed.embedding for seed in seeds]) @ descriptors.T).amax(1)
        best, seed_indices = similarities.topk(min(self.config.max_seeds, len(seeds)))
        return float(best[0]) - self.config.depth_penalty * seeds[0].depth, [seeds[i] for i in seed_indices.tolist()]

    def _find_candidates(self, seeds: list[Seed]) -> dict[int, list[Seed]]:
        """Return the photos without a detection that may contain the category, each with its nearest `seeds`."""
        config, candidates = self.config, {}
        for index in self.photos:
            if index not in self.proposals or self.proposals[index].presence_logit <= 0:
                similarity, nearest = self._find_nearest_seeds(index, seeds)
                is_new = index not in self._retry_similarities and self.model_logits[index] > config.min_model_logit
                if is_new or similarity > self._retry_similarities.get(index, config.min_seed_similarity):
                    retry_similarity = similarity + config.retry_similarity_gain
                    self._retry_similarities[index] = max(config.min_seed_similarity, retry_similarity)
                    candidates[index] = nearest
        return candidates

    def _select_seeds_for_region(self, index: int, embedding: Tensor) -> list[Seed]:
        """Return the labeled and the propagated seeds most similar to a region, excluding the photo's own seed."""
        seeds = [seed for seed_index, seed in self.seeds.items() if seed_index != index]
        similarities = (torch.stack([seed.embedding for seed in seeds]) @ embedding).tolist() if seeds else []
        ranked = [seeds[i] for i in sorted(range(len(seeds)), key=lambda i: -similarities[i])]
        labeled, propagated = [seed for seed in ranked if not seed.depth], [seed for seed in ranked if seed.depth]
        return labeled[: self.config.max_seeds] + propagated[: self.config.max_seeds]

    def _crop_photos(self, photo_seeds: dict[int, list[Seed]]) -> dict[int, PhotoFeatures]:
        with time_stage("matches"):
            boxes = {
                i: localize_category(self.photos[i].full_features, self.target, seeds, self.photos[i].labels)
                for i, seeds in photo_seeds.items()
            }
        return dict(self._load_crops(boxes))

    def _segment_jointly(self, crops: dict[int, PhotoFeatures], photo_seeds: dict[int, list[Seed]]) -> None:
        if not crops:
            return
        with time_stage("matches"):
            cue_logits, potentials = {}, []
            for index, crop in crops.items():
                seeds = photo_seeds[index]
                all_seeds = seeds + self.negative_seeds if seeds else []
                cue_logits[index] = compute_cue_logits(crop, self.target, all_seeds, self.photos[index].labels)
                potentials.append(compute_potentials(crop, self.target, seeds, cue_logits[index]))
            graph = build_overlap_graph(list(crops.values()))
        with time_stage("beliefs"):
            photo_logits = infer_part_logits(list(crops.values()), potentials, graph)
            for (index, crop), potential, logits in zip(crops.items(), potentials, photo_logits, strict=True):
                if not self.photos[index].is_present or (logits > 0).any():
                    logits = suppress_weak_components(crop, logits, cue_logits[index])
                else:
                    logits = _select_best_parts(crop, potential)
                self._store_proposal(index, crop, logits, crop.pool_parts_to_patches(logits > 0), photo_seeds[index])

    def _store_proposal(
        self, index: int, crop: PhotoFeatures, logits: Tensor, coverage: Tensor, seeds: Sequence[Seed]
    ) -> None:
        embedding = F.normalize(coverage @ normalize_tokens(crop.get_tokens()), dim=0)
        presence_logit = self._compute_presence_logit(index, crop, embedding, seeds)
        self.proposals[index] = RegionProposal(crop, logits, coverage, embedding, presence_logit)

    def _compute_presence_logit(
        self, index: int, crop: PhotoFeatures, embedding: Tensor, seeds: Sequence[Seed]
    ) -> float:
        """Return the logit that the region with this `embedding` [C] is the category."""
        if self.photos[index].is_present:
            return MAX_LOGIT
        if not embedding.any():
            return -MAX_LOGIT
        crop_logit = self.target.compute_presence_logit(crop.crop_features)
        config, model_logit = self.config, (self.model_logits[index] + crop_logit) / 2
        if not seeds:
            return model_logit
        similarity = max(float(embedding @ seed.embedding) - config.depth_penalty * seed.depth for seed in seeds)
        seed_logit = (similarity - config.presence_threshold) / config.presence_temperature
        return seed_logit + config.model_logit_weight * model_logit

    def _promote_to_seeds(self, indices: list[int], depth: int) -> list[Seed]:
        with time_stage("seeds"):
            for index in indices:
                proposal, is_exact = self.proposals[index], self.photos[index].has_mask
                self.seeds[index] = Seed.fit(proposal.photo.get_tokens(), proposal.coverage, depth, is_exact)
        return [self.seeds[index] for index in indices]


def _select_best_parts(photo: PhotoFeatures, potentials: Tensor) -> Tensor:
    """Return logits [S] that are positive only near the maximum of `potentials`, for a photo that must have a mask."""
    potentials = potentials.masked_fill(photo.superpixels.area[0] == 0, -MAX_LOGIT)
    return potentials - potentials.max() + 1
