"""Find out which form of messages a template wants, by rendering small chats in each form and reading the results."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from padwise.checkpoint.chat.form import ABSENT, CallForm, InlineReasoning, MessageForm, ReasoningForm
from padwise.checkpoint.chat.matching import MARKER_SHAPE
from padwise.checkpoint.chat.template import ChatTemplate, unless_refused
from padwise.errors import TemplateError, TemplateTimeoutError
from padwise.messages.message import REASONING, Message, Repair

SYSTEM, ASK, REPLY, ASK_AGAIN, REPLY_AGAIN, FUNCTION, RESULT, THOUGHT, VALUE = (f"probe{n}text" for n in range(9))
ARGUMENTS = {"city": VALUE}

_CALL_ID = "call12345"
_PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "Where."}}, "required": []}
TOOLS = [{"type": "function", "function": {"name": FUNCTION, "description": "Look up.", "parameters": _PARAMETERS}}]


def say(role: str, text: Any) -> dict[str, Any]:
    return {"role": role, "content": text}


def calling(arguments: Any = ARGUMENTS, call_id: str | None = _CALL_ID) -> dict[str, Any]:
    call = {"type": "function", "function": {"name": FUNCTION, "arguments": arguments}}
    return {**say("assistant", ""), "tool_calls": [{"id": call_id, **call} if call_id else call]}


def returning(content: Any = RESULT, call_id: str | None = _CALL_ID) -> dict[str, Any]:
    return {**say("tool", content), **({"tool_call_id": call_id} if call_id else {})}


def after(text: str, anchor: str) -> str:
    return text.rpartition(anchor)[2] if anchor in text else ""


@dataclass(frozen=True)
class FittedTemplate:
    """A template with the form of messages that it wants. It renders text to look at, and `ChatRenderer` to encode."""

    template: ChatTemplate
    form: MessageForm

    def render_or_raise(
        self, messages: Sequence[Message], tools: Any = None, prompt: bool = False, variables: Any = None
    ) -> str:
        fitted = _spelled_out(self.form.fit(messages))
        return self.template.render(fitted, self.form.fit_tools(tools), prompt, variables)

    def render(self, messages: Sequence[Message], tools: Any = None, prompt: bool = False) -> str:
        """Render a chat. The text is empty if the template refuses it, as many do with system messages or tools."""
        if not messages:
            return ""
        return unless_refused(lambda: self.render_or_raise(messages, tools, prompt)) or ""

    def answer(self, *messages: Message) -> str:
        """Return what the template writes for these messages, after a question and with a tool on offer."""
        return after(self.render([say("user", ASK), *messages], TOOLS), ASK)

    def with_calls(self, **changes: Any) -> "FittedTemplate":
        return FittedTemplate(self.template, replace(self.form, calls=replace(self.form.calls, **changes)))


def learn_form(template: ChatTemplate) -> MessageForm:
    """Learn the form that a template wants. Raise `TemplateError` if it cannot render a plain exchange."""
    takes_text, takes_parts = _content_kinds(template)
    words = frozenset(re.findall(r"""["']([\w-]+)(?=["'])""", template.whole_text))
    probe = FittedTemplate(template, MessageForm(takes_text, takes_parts, words))
    if can_call := _call_form(probe):
        probe = _with_result_form(probe.with_calls(**vars(can_call)))
    turns = {False: say("assistant", REPLY), **({True: calling()} if can_call else {})}
    forms = {is_call: form for is_call, turn in turns.items() if (form := _reasoning_form(probe, turn))}
    if False not in forms and forms.get(True) is ReasoningForm.INLINE:
        forms = {}  # it strips the tags from replies, and only overlooks them beside calls
    inline = (is_call for is_call, turn in turns.items() if is_call not in forms or _reads_inline(probe, turn))
    return replace(probe.form, reasoning=forms, takes_inline=frozenset(inline if _knows_tags(template) else ()))


def takes_as_it_stands(template: ChatTemplate, form: MessageForm, repair: Repair) -> bool:
    """Tell whether the template writes the same without this repair, as under other tools."""
    probe = FittedTemplate(template, form)
    if repair is Repair.EMPTY_TOOL_CALLS:
        return probe.answer(say("assistant", REPLY) | {"tool_calls": []}) == probe.answer(say("assistant", REPLY))
    arguments = json.dumps(ARGUMENTS) if repair is Repair.STRING_ARGUMENTS else ARGUMENTS
    as_given = probe.with_calls(wants_json=False, takes_raw_arguments=True)
    return as_given.answer(calling(arguments)) == probe.answer(calling())


def _spelled_out(value: Any) -> Any:
    if isinstance(value, InlineReasoning):
        return "".join(value)
    if isinstance(value, dict):
        return {key: _spelled_out(item) for key, item in value.items()}
    return list(map(_spelled_out, value)) if isinstance(value, list) else value


def _content_kinds(template: ChatTemplate) -> tuple[bool, bool]:
    """Tell whether the template renders content given as a string, and as a list of parts."""
    exchange = [say("user", ASK), say("assistant", REPLY)]
    problem = TemplateError("the chat template leaves the messages' text out of the chat")
    as_text = ""
    try:
        as_text = FittedTemplate(template, MessageForm()).render_or_raise(exchange)
    except TemplateTimeoutError:
        raise
    except TemplateError as error:
        problem = error
    as_parts = FittedTemplate(template, MessageForm(takes_text=False)).render(exchange)
    takes_text = ASK in as_text and REPLY in as_text
    printed_the_list = re.search(f"""text["']: ["']({ASK}|{REPLY})""", as_parts)
    takes_parts = ASK in as_parts and REPLY in as_parts and not printed_the_list
    if not takes_text and not takes_parts:
        raise problem
    return takes_text, takes_parts


def _call_form(probe: FittedTemplate) -> CallForm | None:
    """Find the form in which the template writes a call best. Return None if it writes no calls."""

    def flaws(form: CallForm) -> tuple[bool, ...]:
        text = probe.with_calls(**vars(form)).answer(calling())
        is_garbled = repr(ARGUMENTS) in text or json.dumps(json.dumps(ARGUMENTS)) in text
        return FUNCTION not in text, VALUE not in text, is_garbled, "None" in text

    blanks = (ABSENT, "", None)
    choices = product((False, True), (False, True), (False, True), blanks)
    forms = [CallForm(flat, as_json, (blank,), wants_flat_tools=tools) for tools, flat, as_json, blank in choices]
    best = next((form for form in forms if not any(flaws(form))), None) or min(forms, key=flaws)
    if (least := flaws(best))[0]:
        return None
    sound = [replace(best, blanks=(blank,)) for blank in blanks if flaws(replace(best, blanks=(blank,))) <= least]
    # A template may close the turn only where it has a content.
    markers = [len(MARKER_SHAPE.findall(after(probe.with_calls(**vars(f)).answer(calling()), VALUE))) for f in sound]
    best = replace(best, blanks=tuple(f.blanks[0] for f, n in zip(sound, markers, strict=True) if n == max(markers)))
    probe = probe.with_calls(**vars(best))
    prompts = (
        probe.with_calls(wants_flat_tools=flat).render([say("user", ASK)], TOOLS, True) for flat in (False, True)
    )
    shows_tools = [FUNCTION in prompt for prompt in prompts]
    return replace(
        best,
        writes_json=re.search(rf"""{{\s*["']city["']:\s*["']{VALUE}""", probe.answer(calling())) is not None,
        takes_raw_arguments=VALUE in probe.answer(calling(VALUE)),
        wants_flat_tools=best.wants_flat_tools or shows_tools == [False, True],
    )


def _with_result_form(probe: FittedTemplate) -> FittedTemplate:
    def used(probe: FittedTemplate, content: Any = RESULT, call_id: str | None = _CALL_ID) -> str:
        return probe.answer(calling(call_id=call_id), returning(content, call_id), say("assistant", REPLY))

    roles = ("tool", *sorted(probe.form.quoted_words & {"ipython", "observation", "function"}))
    trials = (probe.with_calls(result_role=role, wants_result_names=named) for role in roles for named in (False, True))
    probe = next((trial for trial in trials if RESULT in used(trial)), probe)
    if RESULT not in (with_ids := used(probe)):
        return probe
    # A template that does not print ids may still match results to calls by them.
    prints_ids_if_given = _CALL_ID in with_ids and RESULT in used(probe, call_id=None)
    return probe.with_calls(
        wants_ids=not prints_ids_if_given,
        wants_short_ids=RESULT not in used(probe, call_id=f"call_{'x' * 24}"),
        takes_object_results=RESULT in used(probe, {"value": RESULT}),
    )


def _knows_tags(template: ChatTemplate) -> bool:
    return re.search("</?think>", template.whole_text) is not None


def _written(probe: FittedTemplate, turn: Message) -> str:
    return after(probe.render([say("user", ASK), turn], TOOLS if "tool_calls" in turn else None), ASK)


def _is_in_one_pair_of_tags(text: str) -> bool:
    return re.findall(f"</?think>|{THOUGHT}", text) == ["<think>", THOUGHT, "</think>"]


def _reasoning_form(probe: FittedTemplate, turn: Message) -> ReasoningForm | None:
    for form in ReasoningForm:
        trial = FittedTemplate(probe.template, replace(probe.form, reasoning=dict.fromkeys((False, True), form)))
        text = _written(trial, {**turn, REASONING: THOUGHT})
        if form in (ReasoningForm.INLINE, ReasoningForm.INLINE_UNOPENED):
            is_kept = (FUNCTION if "tool_calls" in turn else REPLY) in text  # some take either a text or calls
            if _knows_tags(probe.template) and _is_in_one_pair_of_tags(text) and is_kept:
                return form
        elif THOUGHT in text and not re.search(f"""thinking["']: ["']{THOUGHT}""", text):  # which is a printed list
            return form
    return None


def _reads_inline(probe: FittedTemplate, turn: Message) -> bool:
    inline = f"<think>\n{THOUGHT}\n</think>\n\n{turn['content']}"
    return _is_in_one_pair_of_tags(_written(probe, {**turn, "content": inline}))
