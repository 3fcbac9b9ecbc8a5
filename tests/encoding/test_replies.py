"""`parse_reply` gives back the message that a template rendered, however the reply is cut into chunks."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import chat, slow, thorough
from tool_replies import (
    TOOLS,
    WITH_CALLS,
    as_the_template_takes,
    call,
    folder_for,
    functions,
    markers_of,
    prompt_and_reply,
    streamed,
    tokenizer_for,
)
from transformers import AutoTokenizer

pytestmark = pytest.mark.filterwarnings("ignore::padwise.PadwiseWarning")

QUESTION = chat("What now?")
SIGNS = [*"'\"\\{}[](),:=<>/ \n\t", "é", "😀", "true", "12", "null", "word", "\n\n"]
QUICK, THOROUGH = ("qwen3", "qwen3_6", "gptoss"), ("gemma4", "glm4_7", "lfm2_2_5", "llama3_1", "mistral_large_4")
CASES = [
    (name, False) if name in QUICK and not is_renamed else (thorough if name in THOROUGH else slow)(name, is_renamed)
    for name in WITH_CALLS
    for is_renamed in (False, True)
]


def messages(markers):
    text = st.lists(st.sampled_from(SIGNS) | st.sampled_from(markers), max_size=5).map("".join)
    prose = st.lists(st.sampled_from(SIGNS), max_size=4).map(lambda parts: f"A{''.join(parts)}z")
    leaf = st.booleans() | st.integers(-999, 999) | st.sampled_from([0.5, -2.25]) | text
    nested = st.dictionaries(st.sampled_from(["k", "two words"]), leaf | st.lists(leaf, max_size=2), max_size=2)
    trip = {"city": text, "days": st.integers(), "price": st.floats(-1e9, 1e9), "late": st.booleans()}
    trip |= {"stops": st.lists(leaf, max_size=2), "extra": nested}
    one = st.one_of(
        st.tuples(st.just("write"), st.fixed_dictionaries({"path": text, "text": text})),
        st.tuples(st.just("plan-trip"), st.fixed_dictionaries({}, optional=trip)),
        st.tuples(st.just("ping"), st.just({})),
    )
    calls = st.lists(one, min_size=1, max_size=3).map(lambda all_: [call(n, i, **a) for i, (n, a) in enumerate(all_)])
    optional = {"reasoning_content": prose.map("Think {}".format), "tool_calls": calls}
    whole = st.fixed_dictionaries({"role": st.just("assistant"), "content": prose | st.just("")}, optional=optional)
    return whole.filter(lambda message: message["content"] or "tool_calls" in message)


def test_the_list_has_every_template_that_renders_calls():
    assert len(WITH_CALLS) == 80  # three of them only where the content is None


@pytest.mark.parametrize(("name", "is_renamed"), CASES)
def test_a_rendered_message_parses_back(name, is_renamed):
    tok = tokenizer_for(name, is_renamed)
    plain = AutoTokenizer.from_pretrained(folder_for(name, is_renamed)[0])

    @settings(max_examples=8)
    @given(messages(markers_of(name, is_renamed)), st.lists(st.integers(1, 9), min_size=1, max_size=3))
    def check(message, sizes):
        message = as_the_template_takes(name, message)
        prompt, reply = prompt_and_reply(tok, [*QUESTION, message])
        text, prompt_text = tok.decode(reply), tok.decode(prompt)
        expected = message["content"], message["reasoning_content"] if "Think A" in text else "", functions(message)
        # As ids in which a string's markers are text, as text, and as ids in which they are tokens.
        for given_reply, given_prompt in ((reply, prompt), (text, prompt_text), (plain.encode(text), prompt)):
            parsed = tok.parse_reply(given_reply, TOOLS, given_prompt)
            assert (parsed["content"], parsed.get("reasoning_content", ""), functions(parsed)) == expected, text
            assert streamed(tok, given_reply, given_prompt, sizes) == (parsed, parsed)

    check()
