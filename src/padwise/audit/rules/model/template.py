"""Rules on whether a chat template is consistent with itself."""

import re
from collections.abc import Iterator
from dataclasses import replace

from gguf import TokenType

from padwise.audit.finding import Location
from padwise.audit.rules.model.chat import template_location
from padwise.audit.rules.rule import Problem, Stage, rule
from padwise.audit.rules.subject import Needs, Subject
from padwise.checkpoint.chat.form import ReasoningForm
from padwise.checkpoint.chat.matching import any_of, shared_length
from padwise.checkpoint.chat.probe import (
    ASK,
    ASK_AGAIN,
    REPLY,
    REPLY_AGAIN,
    THOUGHT,
    FittedTemplate,
    after,
    calling,
    say,
)
from padwise.checkpoint.files import TOKENIZER_CONFIG, TOKENIZER_JSON
from padwise.checkpoint.gguf.file import TYPES
from padwise.messages.message import REASONING
from padwise.wording import listed

_ASK, _REPLY = say("user", ASK), say("assistant", REPLY)
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(?:end)?generation(\s*[-+]?%\})")
_EDGE = "\ue000"  # stands for each edge of a generation block
_TAG = re.compile(r"</?[\w:]+>|\[/?[A-Z_]+\]")


def _probe(subject: Subject) -> FittedTemplate | None:
    chat, template = subject.chat, subject.checkpoint.template
    return FittedTemplate(template, chat.form) if chat and template and subject.spec.architecture.generates else None


@rule("generation-prompt-differs", Stage.FILES, "warning", "note", needs=Needs.TEMPLATE_IN_USE)
def generation_prompt_differs(subject: Subject) -> Iterator[Problem]:
    """The template starts a reply one way in the generation prompt, and another way in training.

    A fine-tune then learns to continue one text, and is served another. Either the prompt opens no assistant turn, or
    it writes text that trained turns lack, such as `<think>`. It is a note if the template has a field for reasoning,
    and turns with reasoning do match the prompt.
    """
    if (probe := _probe(subject)) is None or not (prompt := after(probe.render([_ASK], prompt=True), ASK)):
        return
    where = [template_location(subject)]
    trained = after(probe.render([_ASK, _REPLY]), ASK).partition(REPLY)[0]
    if trained.startswith(prompt):
        header = _TAG.sub("", trained.removeprefix(prompt)).strip()
        if header and prompt == after(probe.render([_ASK]), ASK) and not prompt.strip().endswith(header):
            yield Problem(
                f"A trained reply starts with {trained.removeprefix(prompt)!r}, and add_generation_prompt writes "
                "nothing. The model is left to choose whose turn it is.",
                "Write that header at the template's end, under {% if add_generation_prompt %}.",
                where,
            )
        return
    start = re.sub(r"\S*$", "", prompt[: shared_length(prompt, trained)])
    difference = f"The generation prompt ends with {prompt.removeprefix(start)!r}, and a trained reply"
    found = f"has {trained.removeprefix(start)!r} there" if trained != start else "has nothing there"
    if after(probe.render([_ASK, _REPLY | {REASONING: THOUGHT}]), ASK).startswith(prompt):
        remedy = "Train on replies that have reasoning, or serve with the template's switch for it turned off."
        is_inline = probe.form.reasoning.get(False) in (ReasoningForm.INLINE, ReasoningForm.INLINE_UNOPENED)
        yield Problem(f"{difference} without reasoning {found}.", remedy, where, "warning" if is_inline else "note")
    else:
        remedy = "Make the template write the same in both places, or give another with --chat-template."
        yield Problem(f"{difference} {found}. A fine-tune is served a start that it was not trained on.", remedy, where)


@rule("generation-block-wrong", Stage.FILES, "warning", needs=Needs.TEMPLATE_IN_USE)
def generation_block_wrong(subject: Subject) -> Iterator[Problem]:
    """The template's `{% generation %}` block does not hold each reply with its turn end, or holds a user's text.

    transformers' `return_assistant_tokens_mask` and TRL's `assistant_only_loss` train what the block holds. With the
    turn end outside, the model never learns to stop. SafeTokenizer does not use the block.
    """
    probe, chat = _probe(subject), subject.chat
    if probe is None or chat is None or not _GENERATION_TAG.search(probe.template.text):
        return
    marked = _GENERATION_TAG.sub(rf"\1if true %}}{_EDGE}{{% endif\2", probe.template.text)
    messages = [_ASK, _REPLY, say("user", ASK_AGAIN), say("assistant", REPLY_AGAIN)]
    text = FittedTemplate(replace(probe.template, text=marked), probe.form).render(messages)
    inside = "".join(text.split(_EDGE)[1::2])
    ending = chat.reply if chat.reply and not chat.reply.is_next_role else None
    if REPLY_AGAIN not in text:
        return
    if REPLY_AGAIN not in inside:
        fault = "leaves the reply out, so assistant_only_loss does not train it"
    elif ASK in inside or ASK_AGAIN in inside:
        fault = "holds the user's text, so assistant_only_loss trains that too"
    elif ending and not any(marker in after(inside, REPLY_AGAIN) for marker in ending.closing):
        fault = f"leaves {ending.last} out, so under assistant_only_loss the model does not learn to stop"
    else:
        return
    yield Problem(
        f"The template's generation block {fault}.",
        "Start the block after the assistant's header, and end it after the turn end.",
        [template_location(subject)],
    )


@rule("decoding-hides-marker", Stage.FILES, "warning", "note", needs=Needs.TEMPLATE_IN_USE)
def decoding_hides_marker(subject: Subject) -> Iterator[Problem]:
    """A tag around the model's reasoning or its tool calls is flagged as special.

    Pipelines, servers and reward functions decode with `skip_special_tokens=True`. The tag then vanishes, and nothing
    can tell the reasoning from the answer. A tool call's tags are only a note, as servers that parse calls keep those
    tags.
    """
    if (probe := _probe(subject)) is None:
        return
    added, roles = subject.checkpoint.added_tokens, {token.id for token in subject.spec.roles.values() if token}
    hidden = any_of(
        text for text, token in added.items() if token.special and _TAG.fullmatch(text) and token.id not in roles
    )
    plain = set(hidden.findall(probe.render([_ASK, _REPLY, _ASK, _REPLY]).rpartition(ASK)[0]))
    reasoning = after(probe.render([_ASK, _REPLY | {REASONING: THOUGHT}]), ASK).partition(REPLY)[0]
    before, thought, behind = reasoning.partition(THOUGHT)
    around = [*hidden.findall(before)[-1:], *hidden.findall(behind)[:1]] if thought else []
    of_reasoning = [
        tag
        for tag in dict.fromkeys([*around, *hidden.findall("<think></think>")])
        if tag in probe.template.whole_text and (tag not in plain or "think" in tag)
    ]
    of_calls = [
        tag for tag in dict.fromkeys(hidden.findall(probe.answer(calling()))) if tag not in {*plain, *of_reasoning}
    ]
    for tags, what in ((of_reasoning, "its reasoning"), (of_calls, "a tool call")):
        if tags:
            change, where = _making_visible(subject, tags)
            yield Problem(
                f"Decoding with skip_special_tokens=True drops {listed(tags)}, with which the model marks {what}.",
                f"{change}, or decode with skip_special_tokens=False.",
                where,
                "warning" if tags is of_reasoning else "note",
            )


def _making_visible(subject: Subject, tags: list[str]) -> tuple[str, list[Location]]:
    checkpoint, files = subject.checkpoint, subject.checkpoint.tokenizer_files
    if files.gguf:
        ids = listed(map(checkpoint.id_of, tags))
        return f"Set the type of {ids} to {TokenType.USER_DEFINED} (user-defined)", [Location(files.gguf.name, TYPES)]
    config = files.document(TOKENIZER_CONFIG)
    where = [Location(TOKENIZER_CONFIG, "added_tokens_decoder")] if "added_tokens_decoder" in config else []
    if TOKENIZER_JSON in files.paths or not where:
        where.insert(0, Location(TOKENIZER_JSON, "added_tokens"))
    change = f'Set "special" to false for these in {listed(each.file for each in where)}'
    if checkpoint.tokenizer is not None and not set(tags).isdisjoint(checkpoint.tokenizer.all_special_tokens):
        change += ", and take them out of each list of special tokens"
    return change, where
