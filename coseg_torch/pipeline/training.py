"""Training: from labels and names to pseudo-labels, and from those to a `CategoryModel`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress, islice
from operator import is_

import torch
import torch.nn.functional as F
from torch import Tensor

from coseg_torch.annotations.label import DEFAULT_CATEGORY
from coseg_torch.classification.category_model import CategoryModel, CategoryName, PatchClassifier
from coseg_torch.classification.name_labels import (
    NAME_LABEL_CONFIG,
    EmbeddedFrame,
    build_name_targets,
    compute_match_margin,
    validate_name,
)
from coseg_torch.classification.naming import NamedLabel, find_common_noun, infer_name, locate_name, weigh_name
from coseg_torch.classification.pseudo_labels import (
    LabeledFrame,
    compute_negative_weights,
    compute_pseudo_labels,
    order_by_priority,
    select_common_regions,
)
from coseg_torch.classification.training import (
    PatchTargets,
    UnlabeledFrames,
    sample_descriptors,
    train_category,
    train_classifier,
)
from coseg_torch.classification.vocabulary import load_vocabulary
from coseg_torch.classification.whitening import FeatureWhitener
from coseg_torch.features.patch_features import PatchFeatureMap
from coseg_torch.media import Frame
from coseg_torch.models.registry import is_pretrained_encoder
from coseg_torch.pipeline.context import RunContext
from coseg_torch.pipeline.frame_pool import FrameKey, FramePool
from coseg_torch.pipeline.object_masks import segment_training_frame
from coseg_torch.pipeline.region_index import build_text_classifier
from coseg_torch.pipeline.training_frames import (
    TrainingExample,
    load_training_data,
    select_labeled_frames,
    select_saliency_frames,
)
from coseg_torch.pipeline.video import VideoInput
from coseg_torch.pipeline.video_index import VideoIndex
from coseg_torch.results import Question
from coseg_torch.utils.parallel import parallel_map

_AMBIGUOUS_MESSAGE = "The frames labelled present share more than one thing. Click on the one that you mean."
_SINGLE_SHOT_MESSAGE = (
    "This frame shows more than one thing, and no other label chooses. Click on the one that you mean."
)
_MAX_NAMING_LABELS = 8
"""The number of present labels, and of absent ones, that choose a category's noun."""
_MAX_COMMON_NOUN_FRAMES = 48
_MINED_FRAMES_PER_MASK = 3
"""Of `LoopSettings.training_masks`, so that a preset with fewer SAM calls also makes fewer SigLIP calls."""


@dataclass(frozen=True)
class TrainingResult:
    model: CategoryModel
    category_names: list[str]
    """Of the model's categories. A category of which no example was found is left out."""
    questions: list[Question]


@dataclass
class _CategoryData:
    """One category's training data, as the steps of `_Trainer` extend it."""

    category: str
    name: CategoryName | None = None
    examples: list[TrainingExample] = field(default_factory=list)
    labeled_targets: list[PatchTargets] = field(default_factory=list)
    """One for each of `examples`."""
    frames: dict[FrameKey, EmbeddedFrame] = field(default_factory=dict)
    """The unlabeled frames that the name sorts into examples, best first."""
    classifier: PatchClassifier | None = None
    """The latest preliminary one."""
    uses_saliency: bool = False
    object_targets: dict[FrameKey, PatchTargets] = field(default_factory=dict)
    """The positive targets that SAM outlined. They replace their frames' pseudo-labels."""

    def list_targets(self) -> list[tuple[FrameKey, PatchTargets]]:
        """Return the targets with their frames: those of the labels, then those of the name."""
        keys, targets = [example.key for example in self.examples], list(self.labeled_targets)
        if self.name is not None:
            frame_keys = list(self.frames)
            named = build_name_targets(list(self.frames.values()), self.name, self.classifier, self.labeled_targets)
            keys, targets = keys + [frame_keys[index] for index in named], targets + list(named.values())
        pairs = [
            (key, one)
            for key, one in zip(keys, targets, strict=True)
            if not one.present or key not in self.object_targets
        ]
        return [*self.object_targets.items(), *pairs]

    def build_targets(self) -> list[PatchTargets]:
        return [target for _, target in self.list_targets()]

    def list_inexact_positives(self) -> dict[FrameKey, PatchTargets]:
        """Return the positive targets without a user's mask: clicks and boxes, frame labels, and then the name's."""
        positives = {key: target for key, target in self.list_targets() if target.present}
        order = order_by_priority([example.labeled_frame for example in self.examples], range(len(self.examples)))
        exact = {one.key for one in self.examples if one.label and one.label.present and one.label.mask is not None}
        keys = [*(self.examples[index].key for index in order), *positives]
        return {key: positives[key] for key in keys if key in positives and key not in exact}


def _segment_objects(
    context: RunContext, video: VideoInput, index: VideoIndex, items: list[tuple[int, Tensor]], category: str
) -> list[Tensor]:
    """Return SAM's patch coverage for each of `items`, a position and its patch scores. See `FrameFunction`."""
    frame_indices = index.frame_indices[[position for position, _ in items]].tolist()
    frames, feature_maps = (
        video.iter_frames(context, index, frame_indices),
        video.get_feature_maps(context, index, frame_indices),
    )

    def segment_frame(item: tuple[Frame, PatchFeatureMap, tuple[int, Tensor]]) -> Tensor:
        frame, feature_map, (_, scores) = item
        labels = [label for label in video.labels if label.category == category and frame.index in label.frames]
        return segment_training_frame(context, frame, feature_map, scores, labels)

    return list(parallel_map(segment_frame, list(zip(frames, feature_maps, items, strict=True))))


def _filter_saliency_examples(
    examples: Sequence[TrainingExample], whitener: FeatureWhitener, is_semantic: bool
) -> list[TrainingExample]:
    """Keep all labeled examples, and the saliency examples that the videos share and no absent label contradicts.

    Descriptors that are not `is_semantic` change with the lighting. In one unlabeled video, which has nothing else to
    compare with, all examples of a shot are therefore kept if one is.
    """
    salient = [example for example in examples if example.label is None]
    labeled = [example for example in examples if example.label is not None]

    def pool_region(frame: LabeledFrame) -> Tensor:
        coverage = frame.label.to_patch_coverage(frame.feature_map.grid)
        return coverage @ whitener.whiten(frame.feature_map.get_descriptors())

    regions = F.normalize(torch.stack([pool_region(example.labeled_frame) for example in salient]), dim=1)
    source_ids = torch.tensor([example.labeled_frame.source_id for example in salient], device=regions.device)
    negatives = [
        frame.feature_map.get_descriptors()[compute_negative_weights(frame, whitener) > 0.5]
        for frame in (example.labeled_frame for example in labeled)
    ]
    whitened_negatives = whitener.whiten(torch.cat(negatives)) if any(map(len, negatives)) else None
    is_common = select_common_regions(regions, source_ids, whitened_negatives).tolist()
    if not is_semantic and not labeled and len(source_ids.unique()) == 1:
        shots = [example.labeled_frame.shot_index for example in salient]
        common_shots = set(compress(shots, is_common))
        is_common = [shot in common_shots for shot in shots]
    return [example for example, keep in zip(salient, is_common, strict=True) if keep] + labeled


class _Trainer:
    """The steps of training, in the order of its methods."""

    def __init__(self, pool: FramePool, unlabeled: Sequence[UnlabeledFrames]) -> None:
        self.pool, self.unlabeled, self.context = pool, unlabeled, pool.executor.context
        self.whitener = FeatureWhitener.fit(sample_descriptors(unlabeled))
        self.questions: list[Question] = []

    def find_shared_name(self, examples: Sequence[TrainingExample]) -> CategoryName | None:
        """Find the noun that the videos share. `examples` are absent labels."""
        durations = self.pool.measure_durations()
        keys = self.pool.select_best(durations, 0, _MAX_COMMON_NOUN_FRAMES)
        if len(set(map(self.pool.get_source_id, keys))) < 2:
            return None
        frames = [*self.pool.load_frames(keys).values()]
        labels = self._embed_labels(
            examples, [compute_negative_weights(one.labeled_frame, self.whitener) for one in examples]
        )
        vocabulary = load_vocabulary(self.context.device)
        return find_common_noun(frames, [durations[key] for key in keys], [*labels.values()], vocabulary)

    def interpret_labels(self, data: _CategoryData, all_present: bool) -> None:
        """Compute the pseudo-labels of the category's examples, and let them choose or weigh its name."""
        has_saliency = any(example.label is None for example in data.examples)
        if has_saliency and not all_present:
            is_semantic = is_pretrained_encoder(self.context.settings.features.descriptors)
            data.examples = _filter_saliency_examples(data.examples, self.whitener, is_semantic)
        frames = [example.labeled_frame for example in data.examples]
        present = [frame for frame in frames if frame.label.present]
        if not present:
            weights = [compute_negative_weights(frame, self.whitener) for frame in frames]
            data.labeled_targets = list(map(PatchTargets.from_pseudo_label, frames, weights))
            return
        pseudo_labels, is_described = compute_pseudo_labels(frames, self.whitener), data.name is not None
        weights = pseudo_labels.weights
        if self.context.settings.naming and not has_saliency:
            weights = self._name_category(data, weights)
        data.labeled_targets = list(map(PatchTargets.from_pseudo_label, frames, weights))
        is_single_shot = len({(frame.source_id, frame.shot_index) for frame in present}) == 1
        is_underdetermined = is_single_shot and all(frame.label.kind == "frame" for frame in present)
        data.uses_saliency = has_saliency or (is_underdetermined and data.name is None)
        if pseudo_labels.ambiguous_index is not None and not (is_described and data.name):
            video_number, position = data.examples[pseudo_labels.ambiguous_index].key
            video, index = self.pool.videos[video_number]
            message = _SINGLE_SHOT_MESSAGE if is_underdetermined else _AMBIGUOUS_MESSAGE
            self.questions.append(
                Question(data.category, video.source.name, int(index.frame_indices[position]), message)
            )

    def _name_category(self, data: _CategoryData, weights: list[Tensor]) -> list[Tensor]:
        """Choose or weigh the name by the pseudo-labels' `weights`, and return those moved onto the named object."""
        labels, frames = self._embed_labels(data.examples, weights), [one.labeled_frame for one in data.examples]
        if data.name is None:
            vocabulary = load_vocabulary(self.context.device)
            data.name = infer_name([*labels.values()], vocabulary, self._build_own_name(data.category))
        else:
            data.name = weigh_name(data.name, [*labels.values()], bool(data.frames))
        if data.name is None:
            return weights
        located = [
            locate_name(labels[index], data.name) if index in labels else one for index, one in enumerate(frames)
        ]
        return weights if all(map(is_, located, frames)) else compute_pseudo_labels(located, self.whitener).weights

    def _embed_labels(self, examples: Sequence[TrainingExample], weights: Sequence[Tensor]) -> dict[int, NamedLabel]:
        """Return the labels that choose a noun, by index into `examples`."""
        frames, selected = [example.labeled_frame for example in examples], []
        for present in (True, False):
            indices = [index for index, frame in enumerate(frames) if frame.label.present == present]
            selected += order_by_priority(frames, indices)[:_MAX_NAMING_LABELS]
        embedded = self.pool.load_frames(examples[index].key for index in selected)
        return {
            index: NamedLabel(frames[index], embedded[examples[index].key].regions, weights[index])
            for index in selected
        }

    def _build_own_name(self, category: str) -> CategoryName | None:
        """Return the name of a `category` that contains a word, unlike `c1` or the default."""
        if category == DEFAULT_CATEGORY or (sum(map(str.isalpha, category)) < 2 and category.isascii()):
            return None
        return CategoryName(category, build_text_classifier(self.context, category))

    def match_names(self, categories: Sequence[_CategoryData]) -> None:
        """Add the frames in which each category's name matches best."""
        config, named = NAME_LABEL_CONFIG, [(data, data.name) for data in categories if data.name is not None]
        if not named:
            return
        results = self.pool.search_names([name.classifier for _, name in named], config.matched_frame_count)
        for (data, _), margins in zip(named, results, strict=True):
            margins = self._drop_excluded_frames(data, margins)
            keys = self.pool.select_best(margins, compute_match_margin(len(margins)), config.matched_frame_count)
            data.frames |= self.pool.load_frames(keys)

    def _drop_excluded_frames(self, data: _CategoryData, scores: Mapping[FrameKey, float]) -> dict[FrameKey, float]:
        """Keep the frames that are neither examples of the category yet nor within a range labeled absent."""
        used = {example.key for example in data.examples} | set(data.frames)

        def is_labeled_absent(key: FrameKey) -> bool:
            video, index = self.pool.videos[key[0]]
            labels = (label for label in video.labels if label.category == data.category and not label.present)
            return any(int(index.frame_indices[key[1]]) in label.frames and not label.has_prompt for label in labels)

        return {key: score for key, score in scores.items() if key not in used and not is_labeled_absent(key)}

    def fit_classifier(self, data: _CategoryData, targets: Sequence[PatchTargets]) -> None:
        """Update the preliminary classifier, if `targets` have a positive."""
        if any(target.present for target in targets):
            settings = self.context.settings
            data.classifier = train_classifier(targets, self.unlabeled, self.whitener, settings.loop, settings.seed)

    def mine_frames(self, categories: Sequence[_CategoryData]) -> None:
        """Add the frames that a preliminary classifier ranks highest: further instances, and similar classes."""
        config, named = NAME_LABEL_CONFIG, [data for data in categories if data.name is not None]
        for data in named:
            self.fit_classifier(data, data.build_targets())
        trained = [(data, data.classifier) for data in named if data.classifier is not None]
        if not trained:
            return
        for (data, classifier), scores in zip(
            trained, self.pool.score_frames([one for _, one in trained]), strict=True
        ):
            is_inferred = not data.frames
            count = config.mined_frame_count + is_inferred * config.matched_frame_count // 2
            count = min(count, _MINED_FRAMES_PER_MASK * self.context.settings.loop.training_masks)
            keys = self.pool.select_best(self._drop_excluded_frames(data, scores), config.min_mined_score, count)
            data.frames |= self.pool.load_frames(keys)
            if is_inferred and data.name is not None:
                data.name = validate_name([*data.frames.values()], data.name, classifier)

    def segment_objects(self, data: _CategoryData) -> None:
        """Let SAM outline whole objects in the first positive examples, and refit the preliminary classifier."""
        self.fit_classifier(data, data.build_targets())
        if data.classifier is None:
            return
        targets = dict(islice(data.list_inexact_positives().items(), self.context.settings.loop.training_masks))
        items = {key: (key[1], target.compute_prompt_scores(data.classifier)) for key, target in targets.items()}
        for key, coverage in self.pool.map_frames(_segment_objects, items, "Learning", data.category).items():
            if (target := targets[key].replace_with_mask(coverage)) is not None:
                data.object_targets[key] = target
        if data.name is not None:  # this classifier outlines the name's other examples
            others = [
                one for one in data.build_targets()[len(data.object_targets) :] if one.is_labeled or not one.present
            ]
            self.fit_classifier(data, [*data.object_targets.values(), *others])

    def train_categories(self, categories: Sequence[_CategoryData]) -> TrainingResult:
        """Train every category that has a positive example, with the others' objects as further negatives."""
        settings, all_targets = self.context.settings, [data.build_targets() for data in categories]
        trained = {}
        for data, targets in zip(categories, all_targets, strict=True):
            if any(target.present for target in targets):
                others = [one for other in all_targets if other is not targets for one in other if one.present]
                targets = [*targets, *(target.to_negative() for target in others)]
                trained[data.category] = train_category(
                    targets, self.unlabeled, self.whitener, data.uses_saliency, settings.loop, settings.seed, data.name
                )
        return TrainingResult(CategoryModel(tuple(trained.values())), list(trained), self.questions)


@torch.inference_mode()
def train_model(
    pool: FramePool, category_names: Sequence[str], queries: Mapping[str, str], all_present: bool
) -> TrainingResult:
    """Train the categories that have a present label or a description.

    Args:
        pool: The indexed videos, with their labels.
        category_names: All categories. If none has a present label or a description, the first is the object that the
            videos share, or with `all_present` the salient one.
        queries: Descriptions by category name.
        all_present: Every frame shows the object.
    """
    context = pool.executor.context
    examples, unlabeled = load_training_data(pool, select_labeled_frames(pool.videos))
    trainer, categories = _Trainer(pool, unlabeled), []
    for category in category_names:
        data = _CategoryData(
            category, examples=[one for one in examples if one.label and one.label.category == category]
        )
        if category in queries:
            data.name = CategoryName(queries[category], build_text_classifier(context, queries[category]))
        categories.append(data)
    labeled = {example.label.category for example in examples if example.label and example.label.present}
    if labeled or queries:
        categories = [data for data in categories if data.category in labeled or data.name is not None]
    else:
        del categories[1:]
        if context.settings.naming and not all_present:
            categories[0].name = trainer.find_shared_name(categories[0].examples)
    trainer.match_names(categories)
    if not labeled and not queries and not categories[0].frames:
        categories[0].name = None
        categories[0].examples += load_training_data(pool, select_saliency_frames(pool.videos), False)[0]
    for data in categories:
        trainer.interpret_labels(data, all_present)
    trainer.mine_frames(categories)
    for data in categories if context.settings.uses_sam else ():
        trainer.segment_objects(data)
    return trainer.train_categories(categories)
