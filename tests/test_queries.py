import pytest

from coseg_torch import InputError
from coseg_torch.queries import parse_queries


@pytest.mark.parametrize(
    ("find", "expected"),
    [
        (None, {}),
        (" red  car ", {"red car": "red car"}),
        (["dog", "Dog", "boat = a kayak, x=1"], {"dog": "dog", "boat": "a kayak, x=1"}),
        ({"cafe\u0301": "a=b"}, {"caf\u00e9": "a=b"}),
    ],
)
def test_queries_are_normalized(find, expected):
    assert parse_queries(find) == expected


@pytest.mark.parametrize(
    "find", ["", "=dog", "dog=", "?", "a\x1bb", 7, [None], {"a": 1}, ["a=dog", "A=cat"], "x" * 101, "a=" + "x" * 201]
)
def test_invalid_query_is_an_input_error(find):
    with pytest.raises(InputError, match="find"):
        parse_queries(find)
