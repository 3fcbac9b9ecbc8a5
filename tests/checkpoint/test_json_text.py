import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from padwise.checkpoint.json_text import with_value

KEYS = st.text('ab"}{,:é', max_size=3)
VALUES = st.recursive(
    st.none() | st.integers() | KEYS, lambda each: st.lists(each) | st.dictionaries(KEYS, each), max_leaves=6
)


@pytest.mark.thorough
@given(st.dictionaries(KEYS, VALUES), KEYS, VALUES, st.sampled_from([None, 2, "\t"]))
def test_only_the_one_value_changes(document, key, value, indent):
    text = json.dumps({"outer": document, "last": 1}, indent=indent)
    assert json.loads(with_value(text, ["outer", key], value)) == {"outer": document | {key: value}, "last": 1}


def test_the_layout_stays():
    text = '{\r\n    "a": 1e-05,\r\n    "b": [1,2]\r\n}\r\n'
    assert with_value(text, ["c"], [3, 4]) == text.replace("2]", '2],\r\n    "c": [3, 4]')
    assert with_value(text, ["b"], None) == text.replace("[1,2]", "null")
