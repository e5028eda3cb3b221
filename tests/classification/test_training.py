from coseg_torch.classification.category_model import CategoryModel
from coseg_torch.classification.frame_labels import FrameLabel
from coseg_torch.classification.presence import pool_top_patches
from coseg_torch.classification.pseudo_labels import compute_pseudo_labels
from coseg_torch.classification.training import PatchTargets, train_category
from coseg_torch.settings import LoopSettings


def train_model(collection, frames):
    weights = compute_pseudo_labels(frames, collection.whitener).weights
    targets = list(map(PatchTargets.from_pseudo_label, frames, weights))
    return CategoryModel((train_category(targets, collection.samples, collection.whitener, False, LoopSettings(), 0),))


def test_unseen_classes_are_rejected_and_an_absent_label_rejects_a_similar_class(collection):
    def compute_logit(model, *classes):
        feature_map = collection.make_feature_map(11, *classes)
        descriptors, config = feature_map.get_descriptors(), model.presence_config
        candidate = pool_top_patches(descriptors, model.compute_class_scores(descriptors), config)
        return float(model.categories[0].compute_presence_logits(*candidate, None, config))

    target, similar = collection.TARGET, collection.SIMILAR_CLASS
    frames = [collection.make_frame(index, target, None, FrameLabel(True)) for index in range(3)]
    baseline = train_model(collection, frames)
    with_negative = train_model(collection, [*frames, collection.make_frame(3, similar, None, FrameLabel(False))])
    assert compute_logit(baseline, collection.OTHER_CLASS, collection.SALIENT_DISTRACTOR) < 0
    assert compute_logit(baseline, similar, None) > 0
    assert compute_logit(with_negative, similar, None) < 0 < compute_logit(with_negative, None, target)
