"""Synthetic descriptors: each object class is a direction, with some noise."""

import pytest
import torch
import torch.nn.functional as F

from coseg_torch.classification.pseudo_labels import LabeledFrame
from coseg_torch.classification.training import UnlabeledFrames, sample_descriptors
from coseg_torch.classification.whitening import FeatureWhitener
from coseg_torch.features.patch_features import PatchFeatureMap, quantize_features


class SyntheticCollection:
    """Frames of 10×10 patches, with a background for each video and up to two objects."""

    TARGET, SALIENT_DISTRACTOR, SIMILAR_CLASS, OTHER_CLASS = range(4)
    LEFT_PATCHES, RIGHT_PATCHES = slice(20, 30), slice(70, 80)

    def __init__(self, seed):
        self.generator = torch.Generator().manual_seed(seed)
        self.class_means = means = F.normalize(torch.randn(40, 256, generator=self.generator), dim=1)
        means[self.SIMILAR_CLASS] = F.normalize(means[self.TARGET] + means[self.SIMILAR_CLASS], dim=0)
        self.samples = [UnlabeledFrames(self.make_feature_map(i, i % 2 or None, None), 100 + i) for i in range(12)]
        self.whitener = FeatureWhitener.fit(sample_descriptors(self.samples))

    def make_feature_map(self, source_id, left_class, right_class):
        class_ids, attention = 4 + 3 * source_id + torch.arange(100) % 3, torch.ones(100)
        for indices, class_id in ((self.LEFT_PATCHES, left_class), (self.RIGHT_PATCHES, right_class)):
            if class_id is not None:
                class_ids[indices], attention[indices] = class_id, 20.0 if class_id == self.SALIENT_DISTRACTOR else 8.0
        noise = 0.03 * torch.randn(100, 256, generator=self.generator)
        tokens = quantize_features(F.normalize(self.class_means[class_ids] + noise, dim=1))
        return PatchFeatureMap(tokens.view(1, 10, 10, 256), attention.view(1, 10, 10), torch.tensor([[0.0, 0, 1, 1]]))

    def make_frame(self, source_id, left_class, right_class, label):
        return LabeledFrame(self.make_feature_map(source_id, left_class, right_class), label, source_id)


@pytest.fixture(params=range(3))
def collection(request):
    return SyntheticCollection(request.param)
