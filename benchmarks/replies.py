"""`parse_reply` on the replies of the canitoolcall package, judged by that package's own checks.

Each model is given the template of TRL's that has its syntax, and a byte-level tokenizer with its markers. The replies
are parsed from their text, whole and in each of the package's chunkings, and also a character at a time.
"""

import argparse
import json
import re
import time
from collections import Counter
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from canitoolcall.checks import case_status, run_checks
from canitoolcall.chunking import DEFAULT_STRATEGIES, split
from canitoolcall.fixtures import load_families, load_fixtures
from canitoolcall.results import Observation, ParsedToolCall, ParseResult
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import padwise

FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"
TEMPLATES = {
    "DeepSeek-V3-0324": "deepseekv3_v4",
    "DeepSeek-V4.1": "deepseekv4_1_flash",
    "gemma-4": "gemma4_v10",
    "GLM-4.5": "glm4moe",
    "GLM-4.7": "glm4_7",
    "GLM-5.3": "glm5_3",
    "gpt-oss": "gptoss",
    "Llama-3.3": "llama3_1",
    "Magistral|Ministral|Devstral|Mistral-Small": "mistral_medium_3_5",
    "Qwen3-0.6B": "qwen3",
    "Qwen3-4B-Instruct": "qwen3_instruct_2507",
    "Qwen3-4B-Thinking": "qwen3_thinking_2507",
    "Qwen3-Coder-30B": "qwen3_coder",
    "Qwen3-Coder-Next": "qwen3_coder_next",
    "Qwen3.5": "qwen3_5_think",
    "Qwen3.8": "qwen3_8",
}


@cache
def tokenizer_for(template, markers, stop):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({each: n for n, each in enumerate(alphabet)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens([each for each in markers if not each.endswith("=")])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token=stop)
    tokenizer.chat_template = (FOLDER / f"{template}.jinja").read_text("utf-8")
    return padwise.SafeTokenizer(tokenizer)


def as_result(deltas):
    """Join deltas as an OpenAI client does."""
    functions = [call["function"] for delta in deltas for call in delta.get("tool_calls", ())]
    return ParseResult(
        content="".join(delta.get("content", "") for delta in deltas),
        reasoning_content="".join(delta.get("reasoning_content", "") for delta in deltas),
        tool_calls=tuple(ParsedToolCall(each["name"], json.dumps(each["arguments"])) for each in functions),
    )


def observe(tok, fixture, prompt, stop, markers):
    def streamed(chunks):
        stream = tok.stream_reply(fixture.tools, prompt)
        return as_result([*map(stream.feed, chunks), stream.finish()])

    text = fixture.raw_output + stop
    units = re.findall("|".join([*map(re.escape, markers), r"\w{1,4}", "."]), text, re.DOTALL)
    streams = {each.id: streamed(map("".join, split(units, each, markers))) for each in DEFAULT_STRATEGIES}
    streams["characters"] = streamed(text)
    return Observation(as_result([tok.parse_reply(text, fixture.tools, prompt)]), streams)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--without-stops", action="store_true", help="give no reply its stop token")
    args = parser.parse_args()

    families, statuses, wrong, characters, seconds = load_families(), Counter(), 0, 0, 0.0
    for fixture in load_fixtures():
        template = next((t for name, t in TEMPLATES.items() if re.search(name, fixture.reference_model)), None)
        if template is None:
            continue
        family = families[fixture.family]
        model = next(each for each in family.reference_models if each.repo == fixture.reference_model)
        tok = tokenizer_for(template, (*family.markers, *model.stop_tokens), model.stop_tokens[-1])
        prompt = fixture.generation_prompt or model.default_generation_prompt
        stop = "" if fixture.truncated or args.without_stops else model.stop_tokens[-1]
        seen = observe(tok, fixture, prompt, stop, family.markers)
        start = time.perf_counter()
        tok.parse_reply(fixture.raw_output + stop, fixture.tools, prompt)
        seconds, characters = seconds + time.perf_counter() - start, characters + len(fixture.raw_output)

        rows = run_checks(fixture, family, seen)
        statuses[status := case_status(rows).value] += 1
        expected = [(each.name, each.arguments) for each in fixture.expected.tool_calls] if fixture.expected else []
        results = (seen.nonstream, *seen.streams.values())
        is_wrong = any((call.name, call.arguments()) not in expected for each in results for call in each.tool_calls)
        wrong += is_wrong
        if status == "fail":
            detail = next(row.detail for row in rows if row.status.value == "fail")
            print(f"{'WRONG CALL ' if is_wrong else ''}{fixture.id}: {detail}")

    total, passed = statuses.total(), statuses["pass"] + statuses["soft_pass"]
    print(f"\n{passed} of {total} pass ({passed / total:.1%}), {statuses['soft_pass']} of them up to outer white space")
    print(f"{wrong} give a wrong call")
    print(f"A whole reply takes {seconds / total * 1e3:.2f} ms, for {characters // total} characters")


if __name__ == "__main__":
    main()
