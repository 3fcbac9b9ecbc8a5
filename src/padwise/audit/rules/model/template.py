"""Rules on whether a chat template is consistent with itself."""

import re
from collections.abc import Iterator
from dataclasses import replace

from gguf import TokenType

from padwise.audit.finding import Location
from padwise.audit.measure.model.read_back import EVERY_CALL, Flaw, garbled_messages, garbled_tool_use
from padwise.audit.rules.model.chat import template_location
from padwise.audit.rules.rule import Problem, Stage, rule
from padwise.audit.rules.subject import Needs, Subject
from padwise.checkpoint.chat.form import ReasoningForm
from padwise.checkpoint.chat.format import ChatFormat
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

_ASK, _REPLY, _ASK_AGAIN = say("user", ASK), say("assistant", REPLY), say("user", ASK_AGAIN)
_WORD = re.compile(r"\w+")
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(?:end)?generation(\s*[-+]?%\})")
_EDGE = "\ue000"  # stands for each edge of a generation block
_TAG = re.compile(r"</?[\w:]+>|\[/?[A-Z_]+\]")
_REMEDIES = {
    Flaw.ALTERED: "Write each message's content as it is, with no filter but `trim`.",
    Flaw.DROPPED: "Add it to the template, or give another template with --chat-template.",
    Flaw.REPEATED: "Find the two places in the template that write it, and take one out.",
    Flaw.RESIDUE: "Take it out. Look for a template that was escaped twice, and for a value that may be None.",
    Flaw.ESCAPED: "Take out any entity, `| e` and `| safe`. Jinja escapes the text that `+` joins to a safe value.",
    Flaw.NOT_JSON: "Write the arguments with one `| tojson`, and close each brace around them once.",
}


def _probe(subject: Subject) -> FittedTemplate | None:
    chat, template = subject.chat, subject.checkpoint.template
    return FittedTemplate(template, chat.form) if chat and template and subject.spec.architecture.generates else None


@rule("template-garbles-text", Stage.FILES, "warning", "error", needs=Needs.TEMPLATE_IN_USE)
def template_garbles_text(subject: Subject) -> Iterator[Problem]:
    """The template does not write each message once, and as it is.

    padwise renders a chat of two rounds, and reads it back. It is an error if a message's text is escaped or otherwise
    changed, since the model then reads and learns other text. It is a warning if a question or a reply is left out, if
    a message, a reply's header or BOS is written twice, or if a scrap of code stands between the messages, such as
    `None` or a literal `\\n`.
    """
    if (probe := _probe(subject)) is None:
        return
    first_of_each = {found.flaw: found for found in reversed(list(garbled_messages(probe)))}
    for flaw, found in first_of_each.items():
        yield Problem(
            f"In a chat of two rounds, the template {found}. The model is trained on that text, and served it.",
            _REMEDIES[flaw],
            [template_location(subject)],
            "error" if flaw is Flaw.ALTERED else None,
        )


@rule("template-garbles-call", Stage.FILES, "warning", "error", needs=Needs.TEMPLATE_IN_USE)
def template_garbles_call(subject: Subject) -> Iterator[Problem]:
    """The template writes tool calls, and a call cannot be read back from its output.

    A fine-tune learns to write calls that no server can run. It is an error if even a plain call has HTML entities for
    its quotes, or is broken JSON. In a training run that is a warning, since its chats may have no calls. It is also a
    warning if only hard arguments break, or if the call's name, its arguments or its result are left out. A template
    that writes no calls at all is not reported.
    """
    if (probe := _probe(subject)) is None:
        return
    for found in garbled_tool_use(probe):
        yield Problem(
            f"The template {found}. Chats with tools are trained and served that way.",
            _REMEDIES[found.flaw],
            [template_location(subject)],
            "error" if found.part == EVERY_CALL and subject.has(Needs.MODEL_AT_REST) else None,
        )


@rule("template-ends-wrongly", Stage.FILES, "warning", "note", needs=Needs.TEMPLATE_IN_USE)
def template_ends_wrongly(subject: Subject) -> Iterator[Problem]:
    """The template opens a new turn after a chat's last reply, or does not close that reply.

    A template that writes the assistant's header without `add_generation_prompt` ends every trained chat with an empty
    turn. A trainer that finds the reply by rendering the chat with and without it also cuts at the wrong place. If the
    last reply lacks the turn end that earlier turns have, the model does not learn to stop.

    It is a note if the unasked header follows only a question, since whole chats are then written correctly.
    """
    probe, chat = _probe(subject), subject.chat
    if probe is None or chat is None:
        return
    where, ending = [template_location(subject)], after(chat.sample, REPLY)
    if _opens_reply(probe, ending):
        yield Problem(
            f"Without add_generation_prompt, the template writes {ending!r} after the last reply. Every trained "
            "chat ends by opening another turn.",
            "Write the assistant's header only under {% if add_generation_prompt %}.",
            where,
        )
    elif end := _end_that_last_reply_lacks(subject, chat):
        yield Problem(
            f"The template ends earlier replies with {end}, and not the last one. Training on a chat's last reply "
            "does not teach the model to stop.",
            f"Write {end} after every reply.",
            where,
        )
    elif (unasked := after(probe.render([_ASK]), ASK)) == chat.headers["user"].text and _opens_reply(probe, unasked):
        yield Problem(
            f"The template writes {unasked!r} after a question, with or without add_generation_prompt. Code that "
            "renders a chat one message at a time takes the assistant's header for a part of the question.",
            "Render whole chats, as SafeTokenizer.encode_chat does, and add no header of your own.",
            where,
            "note",
        )


def _end_that_last_reply_lacks(subject: Subject, chat: ChatFormat) -> str | None:
    """Return the marker that closes only earlier replies. One that opens the next turn instead closes nothing."""
    if chat.reply is None or not chat.reply.is_next_role:
        return None
    end = chat.reply.middle
    closes_question = after(chat.sample, ASK).lstrip().startswith(end)
    return end if closes_question or end == subject.checkpoint.role_texts.get("eos") else None


def _opens_reply(probe: FittedTemplate, text: str) -> bool:
    """Say whether a text has a word that the template writes before a reply, and not between a reply and a question."""
    before_reply, _, rest = after(probe.render([_ASK, _REPLY, _ASK_AGAIN]), ASK).partition(REPLY)
    before_question, question, _ = rest.partition(ASK_AGAIN)
    words = set(_WORD.findall(before_reply)) - set(_WORD.findall(before_question))
    return bool(question) and not words.isdisjoint(_WORD.findall(text))


@rule("generation-prompt-differs", Stage.FILES, "warning", "note", needs=Needs.TEMPLATE_IN_USE)
def generation_prompt_differs(subject: Subject) -> Iterator[Problem]:
    """The template starts a reply one way in the generation prompt, and another way in training.

    A fine-tune then learns to continue one text, and is served another. The prompt opens no assistant turn, or it
    writes text that trained turns lack, such as `<think>`, or it is written after earlier messages too. It is a note if
    the template has a field for reasoning, and turns with reasoning do match the prompt.
    """
    if (probe := _probe(subject)) is None or not (prompt := after(probe.render([_ASK], prompt=True), ASK)):
        return
    where = [template_location(subject)]
    yield from _changed_history(probe, where)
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


def _changed_history(probe: FittedTemplate, where: list[Location]) -> Iterator[Problem]:
    """Report a template in which `add_generation_prompt` changes the text between earlier messages."""
    texts = (probe.render([_ASK, _REPLY, _ASK_AGAIN], prompt=prompt) for prompt in (True, False))
    served, trained = (after(text.rpartition(ASK_AGAIN)[0], ASK).replace(REPLY, "TEXT") for text in texts)
    if served and trained and served != trained:
        yield Problem(
            f"With add_generation_prompt, an earlier reply is written as {served!r}, and without it as {trained!r}. "
            "A fine-tune is served chats that it was not trained on.",
            "Move the generation prompt out of the loop over the messages, to the template's end.",
            where,
        )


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
    messages = [_ASK, _REPLY, _ASK_AGAIN, say("assistant", REPLY_AGAIN)]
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
    tags. They are a warning too if the model that `--against` names does not hide them.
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
            in_base = subject.base.added_tokens if subject.base else {}
            is_new = any(tag in in_base and not in_base[tag].special for tag in tags)
            yield Problem(
                f"Decoding with skip_special_tokens=True drops {listed(tags)}, with which the model marks {what}."
                + (" The base's decoding does not." if is_new else ""),
                f"{change}, or decode with skip_special_tokens=False.",
                where,
                "warning" if tags is of_reasoning or is_new else "note",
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
