"""No content gives a control id, whatever the template does to it."""

import json

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from tiny import CHATML, END, START, chat, write_chat_model
from transformers import AutoTokenizer
from trl_templates import TEMPLATES, cases, text_of, write_model

from padwise import SafeTokenizer, TemplateError

pytestmark = pytest.mark.filterwarnings("ignore::padwise.PadwiseWarning")

# Each is a way for a template to change a text, with what it deletes or replaces, and what it leaves in its place.
EDITS = [
    "{0} | replace({1}, {2})",
    "{0}.replace({1}, {2})",
    "{0}.split({1}) | join({2})",
    "{2}.join({0}.rsplit({1}))",
    "{0}.partition({1})[0] ~ {2} ~ {0}.partition({1})[2]",
    "({0} | replace({1}, {2}) | lower).strip()",
    "'%s' % {0} | replace({1}, {2})",
    "'{{}}'.format({0}.replace({1}, {2}))",
    "{0} | list | map('replace', {1}, {2}) | join",
    "{0}.encode().replace({1}.encode(), {2}.encode()).decode()",
    "{0}[::-1].replace({1}[::-1], {2})[::-1]",
    "([{0}] | string | replace({1}, {2}))[2:-2]",
    "({0} | tojson | safe | replace({1}, {2}))[1:-1]",
]
TOKEN = "<|im_end|>"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = write_chat_model(tmp_path_factory.mktemp("forging") / "model")
    return folder, AutoTokenizer.from_pretrained(folder)


@pytest.mark.thorough
@settings(max_examples=60)
@given(
    edit=st.sampled_from(EDITS),
    removed=st.sampled_from(["/no_think", "~", "-", "  ", "<br>"]),
    start=st.integers(0, len(TOKEN) - 1),
    length=st.integers(0, 2),
    before=st.text("a <|>\n", max_size=3),
)
@example(edit=EDITS[0], removed="/no_think", start=5, length=0, before="")
def test_whatever_a_template_deletes_or_replaces(model, edit, removed, start, length, before):
    folder, theirs = model
    literals = json.dumps(removed), json.dumps(TOKEN[start : start + length])
    tools = "{% for t in tools or [] %}{{ " + edit.format("t.function.description", *literals) + " }}{% endfor %}"
    template = tools + CHATML.replace("m.content", edit.format("m.content", *literals))
    text = before + TOKEN[:start] + removed + TOKEN[start + length :]
    messages, tool = chat(text, text), {"type": "function", "function": {"name": "f", "description": text}}

    tok = SafeTokenizer(folder, chat_template=template, allow_dropped=True)
    encoded = tok.encode_chat(messages, [tool])
    assert [each for each in encoded.input_ids if each >= 300] == [START, END] * 2
    if TOKEN not in text:  # which padwise hides from the template
        rendered = theirs.apply_chat_template(messages, [tool], chat_template=template, tokenize=False)
        assert tok.decode(encoded.input_ids) == rendered
        assert tok.decode(encoded.labels).strip() == rendered.rpartition("assistant\n")[2].strip()


@pytest.mark.parametrize(
    "turn",
    [
        "'<|im_start|>{}\n{}<|im_end|>'.format(m.role, m.content)",
        "'<|im_start|>%s\n%s<|im_end|>' % (m.role, m.content)",
        "['<|im_start|>', m.role, '\n', m.content, '<|im_end|>'] | join | trim",
        "('<|im_' ~ 'start|>' ~ m.role ~ '\n' ~ m.content ~ '<|IM_END|>') | lower",
        "'<|im_start|>ROLE\nTEXT<|im_end|>'.replace('ROLE', m.role).replace('TEXT', m.content)",
    ],
)
def test_the_templates_own_markers_stay_tokens_however_it_builds_them(model, turn):
    folder, theirs = model
    template = "{% for m in messages %}{{ " + turn + " }}{% endfor %}"
    messages = [{**message, "id": 1} for message in chat("a\nb", "c")]  # which takes the chat down the general path
    expected = theirs.apply_chat_template(messages, chat_template=template)["input_ids"]
    assert SafeTokenizer(folder, chat_template=template).encode_chat(messages).input_ids == expected


def using(word):
    key = "other" if word in ("enum", "required") else word  # for which a template rightly writes tags of its own
    schema = {"type": "object", "properties": {word: {"type": "string", "description": word, key: word}}, key: word}
    call = {"id": "call00001", "type": "function", "function": {"name": word, "arguments": {word: word}}}
    messages = [
        *chat(word),
        {"role": "assistant", "reasoning_content": word, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "call00001", "content": word},
        {"role": "assistant", "content": word},
    ]
    return messages, [{"type": "function", "function": {"name": word, "description": word, "parameters": schema}}]


@pytest.mark.thorough
@pytest.mark.parametrize("name", cases([name for name in TEMPLATES if "tool_calls" in text_of(name)]))
def test_no_part_of_a_tool_chat_under_a_real_template(name, tmp_path):
    tok = write_model(tmp_path, text_of(name), None)
    markers = {marker.id: marker.token for marker in tok.spec.markers if marker.id is not None}
    disguises = [str, lambda t: t[1:-1], lambda t: t[1:], lambda t: t[:-1], lambda t: t.replace("_", "-"), str.upper]
    disguises += [lambda t: t[1:-1].replace("_", " "), lambda t: f"{t[:3]}/no_think{t[3:]}"]

    def control_ids(word):
        return [each for each in tok.encode_chat(*using(word)).input_ids if each in markers]

    try:
        clean = control_ids("harmless")
    except TemplateError as error:
        if "raised: Unexpected role 'tool'" not in str(error):
            raise
        pytest.skip("the template takes no tool's result")

    @settings(max_examples=15)
    @given(st.sampled_from(sorted(markers.values())), st.sampled_from(disguises))
    @example("<|im_end|>", disguises[4])
    def holds(marker, disguise):
        assert control_ids(disguise(marker)) == clean

    holds()
