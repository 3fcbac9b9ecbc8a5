"""The real chat templates that TRL ships, each with a small tokenizer that has its markers."""

import re
from importlib.util import find_spec
from pathlib import Path

from tiny import byte_level, chat, edit, slow
from transformers.utils.chat_template_utils import render_jinja_template

from padwise import SafeTokenizer

FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"
TEMPLATES = sorted(path.stem for path in FOLDER.glob("*.jinja"))
MARKER = re.compile(r"<[|｜][^<>\s'\"]+>|<\|\"\|>|</?[A-Za-z_]+\|?>|\[/?[A-Z_]{3,}\]")
SYSTEM = {"role": "system", "content": "SYSTEM rules"}
TWO_ROUNDS = chat("FIRST question?", "Initial ANSWER,\n\nin two parts.", "SECOND question?", "12 final WORDS")


def cases(names):
    """The first template of a family is a quick case, and its later versions are slow ones."""
    firsts = {re.match("[a-z]+", name)[0]: name for name in reversed(names)}
    return [name if name in firsts.values() else slow(name) for name in names]


def text_of(name):
    return unmarked((FOLDER / f"{name}.jinja").read_text("utf-8"))


def render(template, messages, tools=None):
    """transformers' text and marked spans; None if the template raises. Content goes in as parts if it must."""
    as_parts = [{**m, "content": [{"type": "text", "text": m["content"]}]} for m in messages]
    for form in (messages, as_parts):
        try:
            [text], spans = render_jinja_template(
                [form],
                tools=tools,
                chat_template=template,
                return_assistant_tokens_mask="endgeneration" in template,
                bos_token="<bos>",
                eos_token="<eos>",
            )
        except Exception:
            continue
        if "FIRST" in text:
            return text, [text[start:end] for start, end in (spans or [[]])[0]]
    return None


def unmarked(template):
    """Each tag becomes a statement that does nothing, so that its whitespace control stays."""
    return re.sub(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})", r"\1set _unused = 0\3", template)


def write_model(folder, template, stops):
    samples = [render(template, TWO_ROUNDS), render(template, [SYSTEM, *TWO_ROUNDS])]
    text = template + "".join(sample[0] for sample in samples if sample)
    tokenizer = byte_level(dict.fromkeys(["<bos>", "<eos>", *MARKER.findall(text), *(stops or ())]))
    tokenizer.save(str(folder / "tokenizer.json"))
    edit(folder / "tokenizer_config.json", tokenizer_class="TokenizersBackend", bos_token="<bos>", eos_token="<eos>")
    (folder / "chat_template.jinja").write_text(template, "utf-8")
    if stops:
        edit(folder / "generation_config.json", eos_token_id=[tokenizer.token_to_id(stop) for stop in stops])
    return SafeTokenizer(folder)
