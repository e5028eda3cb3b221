"""Regions whose embeddings are those of vocabulary nouns, so that no network is needed."""

import pytest
import torch
import torch.nn.functional as F

from coseg_torch.classification.category_model import CategoryName
from coseg_torch.classification.frame_labels import FrameLabel
from coseg_torch.classification.name_labels import EmbeddedFrame, build_name_targets
from coseg_torch.classification.naming import NamedLabel, find_common_noun, infer_name, locate_name, weigh_name
from coseg_torch.classification.pseudo_labels import LabeledFrame
from coseg_torch.classification.training import PatchTargets
from coseg_torch.classification.vocabulary import format_prompt, load_vocabulary
from coseg_torch.features.patch_features import PatchFeatureMap, quantize_features
from coseg_torch.features.region_embeddings import RegionEmbeddings, quantize_embeddings
from coseg_torch.models.registry import load_text_encoder

CPU = torch.device("cpu")
VOCABULARY = load_vocabulary(CPU)
TEXTS = [noun.text for noun in VOCABULARY.nouns]


def get_embedding(text):
    return F.normalize(VOCABULARY.text_tokens[TEXTS.index(text)].float(), dim=0)


def make_frame(*texts, source_id=0):
    """One patch for each text. The first has the most attention."""
    regions = RegionEmbeddings(
        quantize_embeddings(torch.stack([*map(get_embedding, texts)])), torch.arange(len(texts))[None]
    )
    descriptors = F.one_hot(torch.tensor([*map(TEXTS.index, texts)]), len(TEXTS)).float()
    attention = torch.linspace(1.5, 0.5, len(texts))[None, None]
    return EmbeddedFrame(
        PatchFeatureMap(quantize_features(descriptors)[None, None], attention, None), regions, source_id
    )


def make_label(present, *texts, kind="frame"):
    """A present label's pseudo-label, and any prompt, is on the first text."""
    frame, weights = make_frame(*texts), torch.ones(len(texts))
    weights[1:] = not present and kind == "frame"
    return NamedLabel(LabeledFrame(frame.feature_map, FrameLabel(present, kind), 0), frame.regions, weights)


def make_name(text):
    return CategoryName(text, VOCABULARY.build_text_classifier(text, None))


def test_packaged_embeddings_are_those_of_the_text_encoder(require_weights):
    assert len(VOCABULARY.text_tokens) == len(TEXTS)
    require_weights("siglip2")
    texts = TEXTS[:: len(TEXTS) - 1]
    embeddings = load_text_encoder(CPU, None)([*map(format_prompt, texts)])
    assert F.cosine_similarity(embeddings, torch.stack([*map(get_embedding, texts)])).min() > 0.995


@pytest.mark.parametrize(
    ("query", "accepted", "rejected"),
    [
        ("Dogs", "puppy", "cat"),
        ("a bird", "mallard", "airplane"),
        ("motorbike", "dirt bike", "bicycle"),
        ("baby", "baby", "man"),
    ],
)
def test_noun_accepts_its_subtypes_and_no_similar_class(query, accepted, rejected):
    margins = make_name(query).classifier.compute_margins(make_frame(accepted, rejected).regions)
    assert margins[0] > 0 > margins[1]


def test_description_competes_with_the_noun_that_it_mentions():
    embedding = F.normalize(get_embedding("kayak") + 0.7 * get_embedding("tomato"), dim=0)
    regions = RegionEmbeddings(quantize_embeddings(torch.stack([embedding, get_embedding("kayak")])), None)
    margins = VOCABULARY.build_text_classifier("red kayak", lambda _: embedding).compute_margins(regions)
    assert margins[0] > 0 > margins[1]


@pytest.mark.parametrize(
    ("present", "absent", "expected"),
    [
        ([("woman", "road")], [], "person"),
        ([("poodle", "sofa"), ("beagle", "sofa")], [("cat", "grass")], "dog"),
        ([("duck", "water"), ("owl", "tree")], [("cow", "grass")], "bird"),
        ([("baby", "bed"), ("baby", "carpet")], [("man", "bed")], "baby"),
        ([("beagle", "grass"), ("beagle", "sofa")], [("beagle", "sand")], None),  # one individual among its class
    ],
)
def test_labels_choose_the_noun_that_explains_them(present, absent, expected):
    labels = [make_label(True, *texts) for texts in present] + [make_label(False, *texts) for texts in absent]
    name = infer_name(labels, VOCABULARY)
    assert (name and name.text) == expected


def test_own_name_counts_only_as_far_as_it_fits_the_click():
    labels = [make_label(True, "poodle", "cat", kind="click")]
    assert [infer_name(labels, VOCABULARY, make_name(text)).text for text in ("poodle", "cat")] == ["poodle", "dog"]


def test_common_noun_is_the_object_of_most_videos_unless_labeled_absent():
    contents = ["woman", "boy", "skier", "taxi", "suv", "zebra"]
    frames, durations = [make_frame(text, "road", source_id=index) for index, text in enumerate(contents)], [1] * 6
    assert find_common_noun(frames, durations, [], VOCABULARY).text == "person"
    assert find_common_noun(frames, durations, [make_label(False, "man", "sky")], VOCABULARY).text == "car"
    assert find_common_noun(frames[2::3], durations[:2], [], VOCABULARY) is None


def test_name_targets_yield_to_labels_and_to_positives_of_the_same_video():
    contents = [("beagle", 0), ("cat", 0), ("cat", 1), ("poodle", 2)]
    frames = [make_frame(text, "grass", source_id=source_id) for text, source_id in contents]
    absent = PatchTargets(make_frame("poodle", "sand").feature_map, 3, torch.zeros(2), torch.ones(2), False)
    targets = build_name_targets(frames, make_name("dog"), None, [absent])
    assert {index: target.present for index, target in targets.items()} == {0: True, 2: False}
    assert targets[0].foreground.tolist() == [1, 0] and targets[0].background.tolist() == [0, 1]


def test_given_name_moves_a_pseudo_label_from_a_companion_onto_its_object():
    label = make_label(True, "woman", "road", "poodle")
    name = weigh_name(make_name("dog"), [label])
    assert name.trust == 1 and locate_name(label, name).label.mask.tolist() == [[False, False, True]]
    assert locate_name(label, make_name("person")) is label.frame


def test_label_on_a_missed_frame_does_not_discard_the_name():
    missed, clear = make_label(True, "cat", "sofa"), make_label(True, "poodle", "sofa")
    assert weigh_name(make_name("dog"), [missed]) is None
    assert weigh_name(make_name("dog"), [missed], has_matches=True).trust > 0.7
    assert infer_name([make_label(True, "rock", "sky"), *[clear] * 3], VOCABULARY).text == "dog"
