import copy
import json
from unicodedata import normalize

import pytest
from hub_models import CHAT_MODELS, MISTRAL, PHI, QWEN, SMOL, reference, safe
from hypothesis import given
from hypothesis import strategies as st
from tiny import CHATML, START, chat, edit, trained_runs

from padwise import PadwiseWarning, RecordError, SafeTokenizer, TemplateError

# Text that looks like a template's own, to mislead a search for it.
TRICKY = st.lists(
    st.sampled_from(["assistant", "user", "\n", " ", "[/INST]", "[INST]", "a", "12", "é", "<", "🙂"]), max_size=6
).map("".join)


def assert_trains(tok, example, replies, end):
    for run, reply in zip(trained_runs(tok, example), replies, strict=True):
        assert run.endswith(end)
        # Mistral's [/INST] is text, and its bracket can share a token with the reply's first character.
        trained = normalize("NFC", run.removesuffix(end).strip())
        assert trained in (normalize("NFC", reply.strip()), normalize("NFC", f"]{reply}".strip()))


@pytest.mark.thorough
@pytest.mark.parametrize("name", CHAT_MODELS)
def test_real_chats(name, model_named, shared):
    tok, theirs = safe(model_named(name)), reference(model_named(name))
    chats = [
        json.loads(line)["messages"] for line in (shared / "data/oasst/chats.jsonl").read_text("utf-8").splitlines()
    ]
    batch = tok({"messages": chats})
    assert batch["input_ids"] == theirs.apply_chat_template(chats)["input_ids"]
    for messages, labels in zip(chats, batch["labels"], strict=True):
        example = tok.encode_chat(messages)
        assert example.labels == labels
        end = theirs.decode([label for label in labels if label != -100][-1:])
        assert theirs.convert_tokens_to_ids(end) in tok.spec.stop_ids
        replies = [m["content"] for m in messages if m["role"] == "assistant"]
        assert_trains(tok, example, replies, end)


@pytest.mark.thorough
@pytest.mark.parametrize("name", CHAT_MODELS)
@given(texts=st.lists(TRICKY, min_size=2, max_size=6))
def test_exactly_the_replies_are_trained(name, model_named, texts):
    tok = safe(model_named(name))
    end = {MISTRAL: "</s>", PHI: "<|end|>"}.get(name, "<|im_end|>")
    example = tok.encode_chat(chat(*texts))
    assert_trains(tok, example, texts[1::2], end)
    # A key that the template ignores takes the chat down the general path, which must agree with the quick one.
    assert tok.encode_chat([{**message, "id": 1} for message in chat(*texts)]) == example


def test_a_prompt():
    messages = chat("Hi", "Hello", "More")
    expected = reference(SMOL).apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert safe(SMOL).encode_chat(messages, add_generation_prompt=True).input_ids == expected


@pytest.mark.thorough
def test_tools(model_named):
    def add(a: int):
        """Add one.

        Args:
            a: A number.
        """

    calls = [{"type": "function", "function": {"name": "add", "arguments": {"a": a}}} for a in (1, 2)]
    messages = [
        *chat("Add."),
        {"role": "assistant", "content": "On it.", "tool_calls": calls},
        {"role": "tool", "content": {"sum": 2}},
        {"role": "tool", "content": ""},
        {"role": "assistant", "content": "Done."},
    ]
    template = reference(model_named(QWEN)).chat_template
    before = copy.deepcopy(messages)
    tok = SafeTokenizer(model_named(QWEN), chat_template=template)
    example = tok.encode_chat(messages, [add])
    assert example.input_ids == reference(model_named(QWEN)).apply_chat_template(messages, tools=[add])["input_ids"]
    call = '\n<tool_call>\n{"name": "add", "arguments": {"a": %d}}\n</tool_call>'
    assert trained_runs(tok, example) == [f"On it.{call % 1}{call % 2}<|im_end|>", "Done.<|im_end|>"]
    assert messages == before


def test_turns_in_the_prompt_or_of_no_weight_are_not_trained(folder):
    tok = SafeTokenizer(folder)
    a, b, c, d = chat(*"abcd")
    for row in ({"prompt": [a, b, c], "completion": [d]}, {"messages": [a, {**b, "weight": 0}, c, d]}):
        assert trained_runs(tok, tok.encode_record(row)) == ["d<|im_end|>"]


def test_replies_in_a_row_and_at_the_start(folder):
    tok = SafeTokenizer(folder)
    messages = [
        {"role": role, "content": str(n)} for n, role in enumerate(["assistant", "user", "assistant", "assistant"])
    ]
    assert trained_runs(tok, tok.encode_chat(messages)) == ["0<|im_end|>", "2<|im_end|>", "3<|im_end|>"]


def test_content_as_parts_for_a_template_that_takes_text(folder):
    tok = SafeTokenizer(folder)
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    assert tok.encode_chat(chat(parts, parts)) == tok.encode_chat(chat("a\nb", "a\nb"))
    with pytest.raises(RecordError, match="1 image part and 0 images"):
        tok.encode_chat(chat([{"type": "image"}]))


def test_a_template_that_reacts_to_how_content_ends(folder):
    template = CHATML.replace("{{ m.content }}", "{{ m.content }}{% if not m.content.endswith('.') %}.{% endif %}")
    tok = SafeTokenizer(folder, chat_template=template)
    assert trained_runs(tok, tok.encode_chat(chat("a.", "b.", "c", "d"))) == ["b.<|im_end|>", "d.<|im_end|>"]


def test_the_next_roles_marker_ends_a_turn_only_if_it_is_a_stop(folder):
    template = CHATML.replace("<|im_end|>", "")
    with pytest.raises(TemplateError, match="no stop token or closing marker after message 2"):
        SafeTokenizer(folder, chat_template=template).encode_chat(chat("a", "b"))
    edit(folder / "generation_config.json", eos_token_id=START)
    tok = SafeTokenizer(folder, chat_template=template)
    assert trained_runs(tok, tok.encode_chat(chat(*"abcd"))) == ["b\n<|im_start|>", "d\n<|im_start|>"]


def test_with_no_end_it_raises_and_still_encodes_prompts(folder):
    tok = SafeTokenizer(folder, chat_template="{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}")
    with pytest.raises(TemplateError, match="could not learn to stop"):
        tok.encode_chat(chat("a", "b"))
    assert tok.encode_chat(chat("a", "b", "c"), add_generation_prompt=True).labels is None


def test_a_template_may_shorten_a_prompt_and_not_a_reply(folder):
    tok = SafeTokenizer(folder, chat_template=CHATML.replace("m.content", "m.content | replace('/quiet', '')"))
    with pytest.warns(PadwiseWarning, match="part of user messages"):
        assert tok.encode_chat(chat("Hi /quiet", "b")) == tok.encode_chat(chat("Hi ", "b"))
    with pytest.raises(TemplateError, match=r"part of assistant messages.*allow_dropped"):
        tok.encode_chat(chat("Hi", "Type /quiet"))


def test_nothing_is_left_out_silently(folder):
    tok = SafeTokenizer(folder, chat_template=CHATML.replace("in messages", "in messages if m.role != 'system'"))
    with pytest.raises(TemplateError, match="leaves out system messages"):
        tok.encode_chat([{"role": "system", "content": "s"}, *chat("a", "b")])
    with pytest.raises(TemplateError, match="supports tool calls"):
        tok.encode_chat([*chat("a"), {"role": "assistant", "tool_calls": [{"function": {"name": "f"}}]}])
    with pytest.raises(RecordError, match="unknown role 'asistant'"):
        tok.encode_chat([{"role": "asistant", "content": "a"}])
