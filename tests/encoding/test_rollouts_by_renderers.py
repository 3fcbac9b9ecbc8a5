"""Rollouts and replies against PrimeIntellect's `renderers`, which are written by hand for each family."""

import inspect
import json
import re

import pytest
from tiny import chat, slow, thorough
from tool_replies import TOOLS, as_the_template_takes, call, folder_for, functions, sample
from transformers import AutoTokenizer

from padwise import SafeTokenizer

renderers = pytest.importorskip("renderers", reason="it needs Python 3.11")
pytestmark = pytest.mark.filterwarnings("ignore::padwise.PadwiseWarning")

FAMILIES = {
    "qwen3": "Qwen3",
    "qwen3_vl": "Qwen3VL",
    "qwen3_5_think": "Qwen35",
    "qwen3_6": "Qwen36",
    "qwen3_8": "Qwen38",
    "gemma4_v10": "Gemma4",
    "glm4moe": "GLM45",
    "glm5": "GLM5",
    "glm5_1": "GLM51",
    "glm5_3": "GLM53",
    "inkling": "Inkling",
    "laguna": "LagunaXS2",
    "laguna_v2": "LagunaM1",
    "laguna_v3": "LagunaXS21",
    "laguna_v4": "LagunaS21",
    "llama3_2": "Llama3",
    "nemotron_3_nano": "Nemotron3",
    "nemotron_3_ultra": "Nemotron3Ultra",
    "nemotron_3_5_lightning": "Nemotron35",
    "deepseekv3_v4": "DeepSeekV3",
}
OPENING = chat("Write two files.")


def both(name):
    """A renderer and a SafeTokenizer, over one vocabulary that has every token which the renderer asks for."""
    tokenizer = AutoTokenizer.from_pretrained(folder := folder_for(name)[0])
    config = getattr(renderers.configs, f"{FAMILIES[name]}RendererConfig")(thinking_retention="all")
    kind = getattr(renderers, f"{FAMILIES[name]}Renderer")
    source = "".join(inspect.getsource(inspect.getmodule(each)) for each in kind.__mro__[:-1])
    asked = re.findall(r'token_id\(\s*"(.+?)"', source) + re.findall(r'"(<\|[a-z_]+>|<[a-z_]+\|>)"', source)
    asked += [f"<｜{each.replace('{_US}', '▁')}｜>" for each in re.findall(r'_get_special_token\(\s*f?"(.+?)"', source)]
    tokenizer.add_special_tokens({"extra_special_tokens": asked}, False)
    return kind(tokenizer, config), SafeTokenizer(folder, tokenizer=tokenizer, allow_dropped=True)


@pytest.mark.parametrize("name", [(thorough if name in ("qwen3", "glm5") else slow)(name) for name in FAMILIES])
def test_a_rollout_goes_on_as_the_familys_renderer_does(name):
    renderer, tok = both(name)
    rollout = tok.rollout(OPENING, TOOLS)
    replies = [
        {"content": "", "tool_calls": [call("write", 1, path="a", text="12"), call("plan-trip", 2, days=3)]},
        {"content": "", "tool_calls": [call("ping", 3)]},
        {"content": "All done."},
        {"content": "This one is cut off"},
    ]
    if name.startswith("deepseek"):  # It writes results without the newlines that the template puts between them.
        replies = replies[2:]
    # These close a cut reply otherwise than their templates close a turn.
    for said in replies[: 3 if name.startswith(("glm", "inkling")) or name in ("laguna", "laguna_v2") else None]:
        reply, prompt = as_the_template_takes(name, {"role": "assistant", **said}), rollout.input_ids
        ids = sample(tok, rollout.messages, reply)[: -3 if "cut off" in reply["content"] else None]
        parsed, theirs = rollout.add_reply(ids), renderer.parse_response(ids, tools=TOOLS, prompt_ids=prompt)
        assert parsed["content"].strip() == theirs.content.strip()
        assert functions(parsed) == [
            {"name": each.name, "arguments": as_object(each.arguments)} for each in theirs.tool_calls
        ]

        calls = parsed.get("tool_calls", ())
        new = [
            {"role": "tool", "tool_call_id": each["id"], "name": each["function"]["name"], "content": "Done"}
            for each in calls
        ]
        rollout.add_messages(new or chat("Go on."))
        expected = renderer.bridge_to_next_turn(prompt, ids, new or chat("Go on."), tools=TOOLS).token_ids
        if name in ("laguna", "laguna_v2"):  # It leaves out the newline that the template writes after a turn.
            assert tok.decode(rollout.input_ids) == tok.decode(expected[: len(prompt) + len(ids)]) + "\n" + tok.decode(
                expected[len(prompt) + len(ids) :]
            )
        else:
            assert rollout.input_ids == expected


def as_object(arguments):
    return json.loads(arguments) if isinstance(arguments, str) else arguments
