"""Tokenizers for the templates that render tool calls, as they are and with every marker renamed."""

import re
import tempfile
from functools import cache
from pathlib import Path

from trl_templates import MARKER, TEMPLATES, own_ends, text_of, write_model

_FOLDER = tempfile.TemporaryDirectory()
_TAG_NAME = re.compile(r"(</?(?:[|｜]|atem:)?|\[/?(?=[A-Z_]{3,}\]))([A-Za-z][\w▁]*)(?=[|｜>\]=]| name=)")

PUBLISHED = [name for name in TEMPLATES if not name.endswith("_training")]
# Those that mention calls and yet write none, and so have no reply with one.
WITHOUT_CALLS = {"cohere2", "lfm2_v3", "llama3_1_v2", "mistral_v2", "olmo3_think", "olmo3_think_v2", "olmo3_think_v3"}
WITH_CALLS = [name for name in PUBLISHED if "tool_calls" in text_of(name) and name not in WITHOUT_CALLS]


def tool(name, **types):
    properties = {key: {"type": kind, "description": "It."} for key, kind in types.items()}
    schema = {"type": "object", "properties": properties, "required": []}
    return {"type": "function", "function": {"name": name, "description": f"Does {name}.", "parameters": schema}}


TOOLS = [
    tool("write", path="string", text="string"),
    tool("plan-trip", city="string", days="integer", price="number", late="boolean", stops="array", extra="object"),
    tool("ping"),
]


def call(name, number=0, **arguments):
    return {"id": f"call0000{number}", "type": "function", "function": {"name": name, "arguments": arguments}}


def functions(message):
    return [each["function"] for each in message.get("tool_calls", ())]


def renamed(text):
    """Spell each marker's name backwards, behind a letter."""
    return _TAG_NAME.sub(lambda tag: tag[1] + ("Z" if tag[2].isupper() else "z") + tag[2][::-1], text)


@cache
def folder_for(name, is_renamed=False):
    change = renamed if is_renamed else str
    stops = [each if each == "<eos>" else change(each) for each in own_ends(name) or ()]
    folder = Path(tempfile.mkdtemp(dir=_FOLDER.name))
    tok = write_model(folder, change(text_of(name)), stops)
    # A real model also stops at the token that ends a call.
    return folder, write_model(
        folder, change(text_of(name)), [tok.decode(each) for each in tok.spec.effective_stop_ids]
    )


def tokenizer_for(name, is_renamed=False):
    return folder_for(name, is_renamed)[1]


def markers_of(name, is_renamed=False):
    return sorted(set(MARKER.findall((renamed if is_renamed else str)(text_of(name)))))


def as_the_template_takes(name, message):
    """Leave out what this template refuses or drops beside a call."""
    if "tool_calls" not in message:
        return message
    has_one_call = name.startswith(("gptoss", "llama3"))
    has_no_text = has_one_call or name.startswith(("muse_glimmer", "deepseek_r1", "deepseekv3_v3"))
    calls = message["tool_calls"][: 1 if has_one_call else None]
    return message | {"tool_calls": calls} | ({"content": ""} if has_no_text else {})


def prompt_and_reply(tok, messages, tools=TOOLS, **variables):
    """The ids before the last turn, and those that a model would sample for it."""
    example = tok.encode_chat(messages, tools, **variables)
    trained = [index for index, label in enumerate(example.labels) if label != -100]
    start = max(index for index in trained if index - 1 not in trained)
    return example.input_ids[:start], example.input_ids[start : trained[-1] + 1]


def sample(tok, messages, reply):
    """What a model would sample after its prompt if it wrote as its template does."""
    prompt = tok.decode(tok.encode_chat(messages, TOOLS, add_generation_prompt=True).input_ids)
    start, ids = prompt_and_reply(tok, [*messages, reply])
    if prompt.startswith(tok.decode(start)) and (whole := tok.decode(start + ids)).startswith(prompt):
        return ids_of(tok, whole.removeprefix(prompt))
    plain = {key: value for key, value in reply.items() if key != "reasoning_content"}  # The prompt has closed that.
    return ids if plain == reply else sample(tok, messages, plain)


def ids_of(tok, text):
    return tok._encoder.pipeline.backend.encode(text).ids


def streamed(tok, reply, prompt, sizes, tools=TOOLS):
    """The message, once as the stream has it and once as its deltas add up."""
    stream, deltas, at = tok.stream_reply(tools, prompt), [], 0
    while at < len(reply):
        size = sizes[len(deltas) % len(sizes)]
        deltas.append(stream.feed(reply[at : at + size]))
        at += size
    joined = {"role": "assistant", "content": ""}
    for delta in [*deltas, stream.finish()]:
        joined |= {key: joined.get(key, new[:0]) + new for key, new in delta.items()}
    return stream.message, joined
