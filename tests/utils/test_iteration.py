from coseg_torch.utils.iteration import interleave_round_robin


def test_lists_of_different_lengths_are_interleaved():
    assert interleave_round_robin([[3, 0, 5], [], [1], [4, 2]]) == [3, 1, 4, 0, 2, 5]
