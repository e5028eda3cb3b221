from coseg_torch.annotations import Label
from coseg_torch.results import Question, RunInfo, suggest


def test_long_uncertain_span_outranks_single_frame(tmp_path, builder):
    probabilities = [0.99] * 10 + [0.5] + [0.99] * 9 + [0.35] * 11 + [0.01] * 9
    result = builder.write_clips(tmp_path, {"a": "1" * 20 + "0" * 20}, probabilities=probabilities, cuts=[20, 31])
    assert suggest(result, 9) == [("a", 25), ("a", 10), ("a", 35)]
    assert suggest(result, 1, labels=[Label("a", 25)]) == [("a", 10)]


def test_suggestions_cover_videos_and_skip_labeled_frames(tmp_path, builder):
    info = RunInfo("run", "", labels={"done": {0: True}, "half": {2: True}})
    result = builder.write_clips(
        tmp_path, {"done": "1", "a": "1" * 10, "b": "1" * 9, "half": "1" * 9}, info=info, cuts=[5]
    )
    assert {video for video, _ in suggest(result, 2)} == {"a", "b"}
    assert not {("done", 0), ("half", 2)} & set(suggest(result, 99))


def test_mid_shot_change_outranks_change_at_cut(tmp_path, builder):
    probabilities = [0.99, 0.4, 0.99, 0.99, 0.4, 0.99]
    result = builder.write_clips(tmp_path, {"a": "101101"}, probabilities=probabilities, cuts=[1, 2])
    assert suggest(result, 1) == [("a", 4)]


def test_only_analyzed_frames_are_suggested(tmp_path, builder):
    result = builder.write_clips(tmp_path, {"a": "1" * 13}, every=3)
    assert suggest(result, 3) == [("a", 6)]


def test_uncertain_neighbor_shots_break_ties(tmp_path, builder):
    patterns = {"alone": "111000000", "herd": "111111111"}
    result = builder.write_clips(tmp_path, patterns, probabilities=[0.6] * 3 + [0.5] * 6, cuts=[3, 6])
    assert [video for video, _ in suggest(result, 2)] == ["herd", "alone"]


def test_question_ranks_first_until_answered_by_click(tmp_path, builder):
    questions = [Question("bird", "a", 1, "The bird or the cat?")]
    result = builder.write_shapes(tmp_path, ["cat", "bird"], questions=questions)
    first, *rest = suggest(result, 9)
    assert (first, first.category, first.question) == (("a", 1), "bird", "The bird or the cat?")
    assert {item.frame: (item.category, item.present) for item in rest if item.frame > 1} == {
        2: ("cat", True),
        3: ("cat", False),
    }
    assert not any(item.question for item in suggest(result, 9, [Label("a", 0, category="bird", click=(35, 25))]))
