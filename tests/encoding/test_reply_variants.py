"""Replies that a template would not write: cut off, malformed, written a little otherwise, or in other syntaxes."""

import json
import re
from importlib.util import find_spec

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import chat, edit, thorough
from tool_replies import (
    TOOLS,
    as_the_template_takes,
    call,
    folder_for,
    functions,
    ids_of,
    markers_of,
    prompt_and_reply,
    streamed,
    tokenizer_for,
    tool,
)
from transformers import AutoTokenizer
from trl_templates import text_of, write_model

from padwise import ModelError, PadwiseError, SafeTokenizer, TemplateError

pytestmark = pytest.mark.filterwarnings("ignore::padwise.PadwiseWarning")
needs_response_templates = pytest.mark.skipif(
    not find_spec("transformers.utils.chat_parsing"), reason="this transformers has no response_template"
)

SYNTAXES = ["qwen3", "qwen3_6", "gptoss"]
SYNTAXES += map(thorough, ("deepseekv3_v4", "deepseekv4_1_flash", "gemma4", "glm4_7", "inkling", "lfm2_2_5"))
SYNTAXES += map(thorough, ("llama3_1", "mistral_large_4", "muse_spark", "olmo3_instruct"))
TWO_CALLS = {
    "role": "assistant",
    "content": "",
    "tool_calls": [call("write", path="a.md", text="rm -rf /tmp/x"), call("plan-trip", 1, days=12, stops=["b"])],
}
WRITE = {"name": "write", "arguments": {"path": "a"}}


@pytest.mark.parametrize("name", SYNTAXES)
def test_a_reply_cut_anywhere_gives_only_whole_calls_and_loses_no_text(name):
    tok, message = tokenizer_for(name), as_the_template_takes(name, TWO_CALLS)
    prompt, reply = prompt_and_reply(tok, [*chat("Go"), message])
    for length in range(len(reply)):
        for cut, before in ((reply[:length], prompt), (tok.decode(reply[:length]), tok.decode(prompt))):
            parsed = tok.parse_reply(cut, TOOLS, before)
            assert functions(parsed) == functions(message)[: len(functions(parsed))]
            assert ("rm -rf" in json.dumps(parsed)) == ("rm -rf" in tok.decode(reply[:length]))


@pytest.mark.parametrize("name", SYNTAXES)
def test_any_jumble_of_markers_streams_as_it_parses_whole(name):
    tok = tokenizer_for(name)
    whole = tok.decode(prompt_and_reply(tok, [*chat("Go"), as_the_template_takes(name, TWO_CALLS)])[1])
    pieces = st.sampled_from([*markers_of(name), " ", "\n", "word", "{", whole, whole[:40], whole[-30:]])

    @settings(max_examples=40)
    @given(st.lists(pieces, max_size=7).map("".join), st.integers(1, 7))
    def check(text, size):
        for reply in (text, ids_of(tok, text)):
            parsed = tok.parse_reply(reply, TOOLS, "")
            assert streamed(tok, reply, "", [size]) == (parsed, parsed)

    check()


@pytest.mark.parametrize("name", [each for each in SYNTAXES if "lfm2" not in str(each)])
def test_a_string_may_hold_a_whole_call(name):
    tok = tokenizer_for(name)
    inner = tok.decode(prompt_and_reply(tok, [*chat("Go"), as_the_template_takes(name, TWO_CALLS)])[1][:-1])
    message = {"role": "assistant", "content": "", "tool_calls": [call("write", path="a", text=f"So: {inner} Done.")]}
    prompt, reply = map(tok.decode, prompt_and_reply(tok, [*chat("Go"), message]))
    assert functions(tok.parse_reply(reply, TOOLS, prompt)) == functions(message)
    assert functions(tok.parse_reply(reply.partition(" Done.")[0] + " Do", TOOLS, prompt)) == []


@pytest.mark.parametrize(
    ("name", "reply", "content"),
    [
        ("qwen3", 'So <tool_call>{"arguments":{"path":"a"},"name":"write"}</tool_call>then', "So then"),
        ("qwen3", "<tool_call>{'name': 'write', 'parameters': '{\"path\": \"a\"}'}<|im_end|>", ""),
        ("qwen3_6", "</think><function=write><parameter=path>a</parameter></function><|im_end|>", ""),
        ("qwen3_6", "Hm.<tool_call>\n<function=write>\n<parameter=path>\na\n</function>\n</tool_call><|im_end|>", ""),
        ("gptoss", '<|channel|>commentary to=functions.write <|constrain|>json<|message|>{"path":"a"}<|call|>', ""),
        (
            "gptoss",
            '<|channel|>commentary<|message|>So<|end|><|start|>assistant to=functions.write<|message|>{"path":"a"}',
            "So",
        ),
        thorough("llama3_1", 'So<|python_tag|>{"type": "function", "name": "write", "arguments": {"path": "a"}}', "So"),
        thorough("mistral_large_4", '[TOOL_CALLS]write[CALL_ID]a1b2c3d4e[ARGS]{"path": "a"}', ""),
        thorough("olmo3_instruct", "<function_calls>\nwrite(path = 'a')\n</function_calls>", ""),
    ],
)
def test_what_models_write_a_little_otherwise(name, reply, content):
    parsed = tokenizer_for(name).parse_reply(reply, TOOLS, "<|im_start|>assistant\n<think>" * (name == "qwen3_6"))
    assert (functions(parsed), parsed["content"]) == ([WRITE], content)


@pytest.mark.parametrize(
    ("name", "reply"),
    [
        ("qwen3", '<tool_call>{"name": "write", "arguments": {"path": "a"}</tool_call>'),
        ("qwen3", '<tool_call>{"name": "write", "arguments": {"path": "a", "path": "b"}}</tool_call>'),
        ("qwen3", '<tool_call>{"name": "write", "path": "a"}</tool_call>'),
        ("qwen3", '<tool_call>{"name": "write", "arguments": {"path": "C:\\work"}}</tool_call>'),
        ("qwen3", '<tool_call>{"name": "write", "arguments": {"path": NaN}}</tool_call>'),
        ("qwen3", '<tool_call>{"name": "write", "arguments": {"path": ' + "[" * 5000),
        ("qwen3", "Wrap it in <tool_call> tags."),
        ("qwen3_6", "<tool_call><function=plan-trip><parameter=stops>[1,</parameter></function></tool_call>"),
        ("qwen3_6", "<tool_call><function=write>path is a</function></tool_call>"),
        ("qwen3_6", "Do not run <function=ping></function>"),
        (
            "qwen3_6",
            "<tool_call><function=write><parameter=path>a</parameter>oops\n<parameter=text>\nb</parameter></function></tool_call>",
        ),
        thorough("gemma4", '<|tool_call>call:write{path:<|"|>a,text:<|"|>b<|"|>}<tool_call|>'),
        thorough("lfm2_2_5", "<|tool_call_start|>[write(path='a'), write('b')]<|tool_call_end|>"),
        thorough("mistral_large_4", '[TOOL_CALLS]write[ARGS]{"path": "a"}, "text": "b"}'),
        thorough("llama3_1", 'So: <code>{"name": "ping", "parameters": {}}'),
        thorough("llama3_1", '{"name": "Ada", "parameters": {"age": 36}}'),
        thorough("llama3_1", '{"name": "write", "parameters": {"path": "a"}} is how a call looks.'),
    ],
    ids=lambda value: value[:60],
)
def test_what_is_no_call_stays_text(name, reply):
    assert tokenizer_for(name).parse_reply(reply, TOOLS, "") == {"role": "assistant", "content": reply}


@pytest.mark.parametrize("name", SYNTAXES)
def test_a_call_that_lacks_one_piece_of_its_syntax_is_right_or_is_no_call(name):
    tok, message = tokenizer_for(name), as_the_template_takes(name, TWO_CALLS)
    prompt, reply = map(tok.decode, prompt_and_reply(tok, [*chat("Go"), message]))
    signs = r"""<\|"\|>|<[^<>]+>|\[[A-Z_]+\]|(?<!\[["'])[{}(),:=]|(?<!\[)["'](?!\])"""
    # Without the whole tag that names it, an argument is just a string that holds a closer.
    for sign in (each for each in re.finditer(signs, reply) if not re.search("text|stops", each[0])):
        broken = reply[: sign.start()] + reply[sign.end() :]
        assert all(each in functions(message) for each in functions(tok.parse_reply(broken, TOOLS, prompt))), broken


@pytest.mark.parametrize("stop", ["|", "end", "<"])
def test_a_stop_string_is_not_found_within_a_special_token(stop):
    tok = tokenizer_for("gptoss")
    reply = f"<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>final<|message|>So{stop}on"
    stream = tok._encoder.replies.stream(None, "", stops=[stop], keeps_all_tokens=False)
    stream.feed(ids_of(tok, reply.removesuffix("on")))
    stream.finish(has_stopped=True)
    assert stream.message == {"role": "assistant", "content": "So", "reasoning_content": "Hm"}


@pytest.mark.thorough
def test_a_string_may_begin_with_the_name_of_another_parameter():
    reply = "<|tool_call_start|>[write(path='text file')]<|tool_call_end|>"
    assert functions(tokenizer_for("lfm2_2_5").parse_reply(reply, TOOLS))[0]["arguments"] == {"path": "text file"}


def test_a_marker_that_is_spelled_in_ordinary_tokens_is_text():
    tok, text = tokenizer_for("qwen3"), '<tool_call>{"name": "ping", "arguments": {}}</tool_call>'
    assert functions(tok.parse_reply(ids_of(tok, text))) == [{"name": "ping", "arguments": {}}]
    assert tok.parse_reply([each for letter in text for each in ids_of(tok, letter)])["content"] == text
    assert tok.parse_reply(text, tools=[])["content"] == text


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "12", "12"),
        ({"type": "integer"}, "3.0", 3),
        ({"type": "integer"}, "many", "many"),
        ({"type": "boolean"}, "True", True),
        ({"type": ["string", "null"]}, "None", None),
        ({"anyOf": [{"type": "string"}, {"type": "array"}]}, "12", "12"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/$defs/Code"}, "007", "007"),
        ({"$ref": "#/$defs/Code"}, "7", "7"),
        ({}, '{"k": null}', {"k": None}),
    ],
)
def test_a_bare_value_gets_its_schemas_type(schema, text, value):
    parameters = {"properties": {"x": schema}, "$defs": {"Code": {"$ref": "#/$defs/Text"}, "Text": {"type": "string"}}}
    reply = f"<tool_call><function=f><parameter=x>\n{text}\n</parameter></function></tool_call>"
    [function] = functions(tokenizer_for("qwen3_6").parse_reply(reply, [{"name": "f", "parameters": parameters}], ""))
    assert json.dumps(function["arguments"]) == json.dumps({"x": value})


def test_the_prompt_decides_whether_the_reasoning_is_open():
    tok = tokenizer_for("qwen3_6")
    opened, closed = (
        tok.encode_chat(chat("<think>"), None, True, enable_thinking=on).input_ids for on in (True, False)
    )
    assert tok.parse_reply("Well", prompt=opened) == {"role": "assistant", "content": "", "reasoning_content": "Well"}
    assert tok.parse_reply("Well", prompt="<think>\n") == tok.parse_reply("Well", prompt=opened)
    assert tok.parse_reply("a</think>b", prompt=closed)["content"] == "a</think>b"
    assert tok.parse_reply("a</think>b") == {"role": "assistant", "content": "b", "reasoning_content": "a"}
    assert tok.parse_reply("Hello<|im_end|>")["content"] == "Hello"
    draft = "Maybe <tool_call><function=ping></function></tool_call>"
    assert tok.parse_reply(f"{draft} or not</think>No", TOOLS, opened)["content"] == "No"
    assert "tool_calls" not in tok.parse_reply(ids_of(tok, draft), TOOLS, opened)
    begun = tok.decode(closed) + "<tool_call>\n<function="
    assert functions(tok.parse_reply("ping>\n</function></tool_call>", TOOLS, begun)) == [
        {"name": "ping", "arguments": {}}
    ]


def with_calls(calls):
    """A template that writes its calls as given, with `c` for each function and `m` for the message."""
    return (
        "{{ tools | tojson }}{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{% if m.tool_calls %}"
        f"{{% set cs = m.tool_calls | map(attribute='function') | list %}}{calls}"
        "{% endif %}<eos>{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
    )


EACH, DONE, COMMA = "{% for c in cs %}", "{% endfor %}", "{{ ', ' if not loop.last }}"
PAIRS = "{% for k, v in c.arguments.items() %}"
OTHER_SYNTAXES = {
    "wrapped": EACH
    + '<f name="{{ c.name }}">'
    + PAIRS
    + "<p name=\"{{ k }}\">{{ '<![CDATA[' + v + ']]>' if '<' in v | string else v }}</p>"
    + DONE
    + "</f>"
    + DONE,
    "list": "[CALLS] [{% for c in m.tool_calls %}{{ dict(c.function, id=c.id) | tojson }}" + COMMA + DONE + "]",
    "numbered": "<|act|>["
    + EACH
    + '{"n": "{{ loop.index0 }}", "tool": "{{ c.name }}", "with": {{ c.arguments | tojson }} }'
    + COMMA
    + DONE
    + "]<|/act|>",
    "keyed": "<|tools|>[" + EACH + '{"{{ c.name }}": {{ c.arguments | tojson }}}' + COMMA + DONE + "]<|/tools|>",
    "counted": EACH
    + "<|call|>functions.{{ c.name }}:{{ loop.index0 }}<|args|>{{ c.arguments | tojson }}<|/call|>"
    + DONE,
    "react": EACH + "\nAction: {{ c.name }}\nAction Input: {{ c.arguments | tojson }}" + DONE,
    "python": "[" + EACH + "{{ c.name }}(" + PAIRS + '{{ k }}="{{ v }}"' + COMMA + DONE + ")" + COMMA + DONE + "]",
    "escaped": EACH
    + '<use tool="{{ c.name }}">'
    + PAIRS
    + '<arg n="{{ k }}">{{ (v if v is string else v | tojson) | e | string }}</arg>'
    + DONE
    + "</use>"
    + DONE,
    "lines": EACH + "<call>{{ c.name }}\n" + PAIRS + "{{ k }}: {{ v }}\n" + DONE + "</call>" + DONE,
}


@pytest.mark.parametrize("calls", [thorough(each, id=name) for name, each in OTHER_SYNTAXES.items()])
def test_syntaxes_that_no_template_of_trls_has(calls, tmp_path):
    tok = write_model(tmp_path, with_calls(calls), ["<eos>"])
    message = TWO_CALLS | {"tool_calls": [call("write", path="1", text="a < b & c"), *TWO_CALLS["tool_calls"][1:]]}
    prompt, reply = prompt_and_reply(tok, [*chat("Go"), message])
    parsed = tok.parse_reply(reply, TOOLS, prompt)
    assert (parsed["content"], functions(parsed)) == ("", functions(message))


def test_a_syntax_that_cannot_be_read_back_is_refused(tmp_path):
    tok = write_model(
        tmp_path, with_calls(EACH + "<call>{{ c.name }} {{ c.arguments.values() | join(' ') }}" + DONE), ["<eos>"]
    )
    assert tok.parse_reply("Hello")["content"] == "Hello"
    with pytest.raises(TemplateError, match="cannot read back"):
        tok.parse_reply("<call>ping", TOOLS)


def test_a_name_may_have_spaces_if_its_tool_has():
    reply = "<tool_call><function=Market Trends></function></tool_call>"
    parsed = tokenizer_for("qwen3_6").parse_reply(reply, [tool("Market Trends")], "")
    assert functions(parsed) == [{"name": "Market Trends", "arguments": {}}]


def test_misuse_is_refused():
    tok = tokenizer_for("qwen3")
    for wrong in (None, [[1, 2]], b"text", [-100]):
        with pytest.raises(PadwiseError, match="ids of one sequence"):
            tok.parse_reply(wrong)
    stream = tok.stream_reply()
    stream.feed("a")
    with pytest.raises(PadwiseError, match="has both"):
        stream.feed([5])
    with pytest.raises(PadwiseError, match="has not ended"):
        _ = stream.message


@needs_response_templates
@pytest.mark.parametrize("name", [each for each in SYNTAXES if not any(n in str(each) for n in ("lfm2", "olmo"))])
def test_transformers_parses_by_the_written_response_template(name):
    from transformers.utils.chat_parsing import parse_response

    tok, message = tokenizer_for(name), as_the_template_takes(name, TWO_CALLS)
    prompt, reply = map(tok.decode, prompt_and_reply(tok, [*chat("Go"), message]))
    template = json.loads(json.dumps(tok.response_template, ensure_ascii=False).encode())
    assert functions(parse_response(reply, template, prefix=prompt, tools=TOOLS)) == functions(message)


@needs_response_templates
def test_a_models_own_response_template_is_used(tmp_path):
    write_model(tmp_path, text_of("smollm2"), ["<|im_end|>"])
    fields = {
        "thinking": {"open": "((", "close": "))"},
        "tool_calls": {"open": "@@", "close": "##", "repeats": True, "content": "json"},
        "answer": {"open": "%%", "close": "$$", "content": "json"},
        "content": {"close": "<|im_end|>"},
    }
    edit(tmp_path / "tokenizer_config.json", response_template={"start_anchor": "assistant\n", "fields": fields})
    fields = {"role": "assistant", "reasoning_content": "Hm"}
    tok, text = SafeTokenizer(tmp_path), f"@@{json.dumps(WRITE)}"
    parsed = tok.parse_reply(reply := f"((Hm))So{text}##<|im_end|>", TOOLS)
    assert (functions(parsed), parsed["content"], parsed["reasoning_content"]) == ([WRITE], "So", "Hm")
    assert streamed(tok, ids_of(tok, reply), None, [2]) == (parsed, parsed)
    for broken in (text, text[:-3], f"{text[:-1]}##"):
        assert tok.parse_reply(f"((Hm))So{broken}", TOOLS) == fields | {"content": f"So{broken}"}

    assert tok.parse_reply("a%%{x$$b")["content"].endswith("{x$$b")

    edit(tmp_path / "tokenizer_config.json", response_template={"fields": 3})
    with pytest.raises(ModelError, match="response_template is broken"):
        SafeTokenizer(tmp_path).parse_reply("Hi")


@needs_response_templates
@pytest.mark.parametrize("name", [thorough("glm4moe"), thorough("nemotron_3_nano"), thorough("gemma4_v5")])
def test_trls_response_templates_change_nothing(name):
    from trl import chat_template_utils

    folder, plain = folder_for(name)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.chat_template = getattr(chat_template_utils, f"{name}_chat_template")
    tok = SafeTokenizer(folder, tokenizer=chat_template_utils.add_response_schema(tokenizer))
    for message in (TWO_CALLS, {"role": "assistant", "content": "So."}):
        prompt, reply = prompt_and_reply(plain, [*chat("Go"), message | {"reasoning_content": "Hm."}])
        assert tok.parse_reply(reply, TOOLS, prompt) == plain.parse_reply(reply, TOOLS, prompt)


@settings(max_examples=30)
@given(st.lists(st.sampled_from([*"Ģâ", "Ĥ¬", "a", "ï¿½"]), max_size=80))
def test_broken_characters_are_decoded_as_the_tokenizer_does(pieces):
    tok = tokenizer_for("qwen3")
    ids = [
        tok._encoder.pipeline.backend.token_to_id(letter)
        for piece in pieces
        for letter in piece * (9 if piece != "a" else 1)
    ]
    assert tok.parse_reply(ids)["content"] == tok.decode(ids)
