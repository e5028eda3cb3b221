import pytest
import torch

from coseg_torch.demo import GREEN, Actor, Shot, make_linear_trajectory, render_video
from coseg_torch.features.extractor import load_feature_extractor
from coseg_torch.features.patch_features import SuperpixelDescriptors
from coseg_torch.segmentation.auto_context import compute_context_logits
from coseg_torch.segmentation.context_cascade import train_cascade
from coseg_torch.segmentation.energy import Energy
from coseg_torch.segmentation.superpixel_graph import SuperpixelGraph
from coseg_torch.segmentation.unary_terms import build_saliency_terms
from coseg_torch.settings import Settings


@pytest.mark.parametrize("spatial", [False, True])
def test_context_classifier_preserves_mask_area(spatial, device):
    settings = Settings.from_preset("paper", superpixel_count=500, spatial_learners=spatial)
    frames = list(
        render_video([Shot([Actor("fish", make_linear_trajectory(0.6, 0.44, 0.4, 0.52), -0.44)], GREEN, pan=-1)]).pixels
    )
    clip = load_feature_extractor(settings.features, device, None)(frames, [0] * len(frames), {})
    graph, descriptors = SuperpixelGraph(clip), SuperpixelDescriptors(clip.feature_maps, clip.anchors)
    unary_terms = build_saliency_terms(graph, descriptors, None, False, {}, 0)
    energy = Energy(graph, descriptors, unary_terms, torch.ones_like(clip.shot_ids).bool(), settings.loop, 0)
    layers = train_cascade([energy], 0)
    results = energy.run_rounds(layers)
    assert len(layers) == len(results) - 1 == 2
    for layer, result in zip(layers, results, strict=False):
        predicted = (
            compute_context_logits(layer, energy.compute_context(result), graph.neighbors).view_as(result.mask) > 0
        )
        assert (predicted & result.mask).sum() > 0.85 * (predicted | result.mask).sum()
        assert predicted.sum() / result.mask.sum() == pytest.approx(1, abs=0.05)
