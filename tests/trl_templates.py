"""The real chat templates that TRL ships, each with a small tokenizer that has its markers."""

import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from tiny import byte_level, chat, edit, random_model, slow
from transformers import AutoModelForCausalLM, AutoTokenizer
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


@cache
def reference_ends(name):
    """The marker that ends each of the two replies in TRL's marked version of a template; None if there is none."""
    for candidate in (name, f"{name}_training"):
        path = FOLDER / f"{candidate}.jinja"
        if path.exists() and "endgeneration" in (template := path.read_text("utf-8")):
            trained = "".join(render(template, TWO_ROUNDS)[1])
            first, last = (trained.partition(words)[2] for words in ("in two parts.", "final WORDS"))
            closing = MARKER.findall(last)
            if len(closing) > 1 and closing[-1] == "<eos>":  # Phi's turn end is followed by EOS
                closing.pop()
            return MARKER.findall(first)[len(closing) - 1], closing[-1]
    return None


def own_ends(name):
    """The same, where TRL's version ends the chat with another token than the template itself."""
    ends = reference_ends(name)
    own_ending = MARKER.findall(render(text_of(name), TWO_ROUNDS)[0].partition("WORDS")[2])
    return (ends[0], own_ending[0]) if ends and own_ending and ends[1] not in own_ending else ends


def write_model(folder, template, stops, pad=None):
    samples = [render(template, TWO_ROUNDS), render(template, [SYSTEM, *TWO_ROUNDS])]
    text = template + "".join(sample[0] for sample in samples if sample)
    tokenizer = byte_level(
        dict.fromkeys(["<bos>", "<eos>", *MARKER.findall(text), *(stops or ()), *filter(None, [pad])])
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    edit(folder / "tokenizer_config.json", tokenizer_class="TokenizersBackend", bos_token="<bos>", eos_token="<eos>")
    edit(folder / "tokenizer_config.json", pad_token=pad or ...)
    (folder / "chat_template.jinja").write_text(template, "utf-8")
    if stops:
        edit(folder / "generation_config.json", eos_token_id=[tokenizer.token_to_id(stop) for stop in stops])
    return SafeTokenizer(folder, allow_dropped=True)  # many of them drop reasoning or tools


def write_llama(folder, name, pad="<pad>", auto_class=AutoModelForCausalLM, **settings):
    """A random model under this template, which stops on the tokens that end its replies; and its tokenizer."""
    stops = list(write_model(folder, text_of(name), own_ends(name), pad).spec.effective_stop_ids)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    stops = list(dict.fromkeys([tokenizer.eos_token_id, *stops]))
    ids = {"pad_token_id": tokenizer.pad_token_id, "bos_token_id": tokenizer.bos_token_id, "eos_token_id": stops}
    sizes = {"vocab_size": len(tokenizer), "num_hidden_layers": 1, "max_position_embeddings": 4096}
    model = random_model("llama", auto_class, **sizes | ids | settings)
    model.save_pretrained(folder)
    return model, tokenizer
