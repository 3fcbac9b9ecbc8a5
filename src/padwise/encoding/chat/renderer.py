"""Render a chat into annotated text, which knows which text is the user's, and which the assistant is trained on."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from padwise.checkpoint.chat.format import ChatFormat, learn_format
from padwise.checkpoint.chat.template import ChatTemplate, unless_refused
from padwise.checkpoint.checkpoint import Checkpoint
from padwise.checkpoint.spec import TokenSpec
from padwise.checkpoint.stops import configured_stop_ids
from padwise.encoding.annotated_text import AnnotatedText
from padwise.encoding.chat.calls import has_garbled_call
from padwise.encoding.chat.continuing import ContinuedChat, cut_at_mark
from padwise.encoding.chat.escaper import ControlTokenEscaper, is_switch, trusted_markers
from padwise.encoding.chat.losses import EARLIER_REASONING, Dropped, PieceKind
from padwise.encoding.chat.rendering import Rendering, TracedChat
from padwise.encoding.chat.skeleton import TemplateSkeleton
from padwise.encoding.chat.splitting import ChatExample, split
from padwise.encoding.chat.turns import AssistantTurn, TurnFinder
from padwise.encoding.control import ControlTokens
from padwise.errors import TemplateError, TemplateTimeoutError
from padwise.messages.images import image_parts
from padwise.messages.message import is_excluded
from padwise.records.record import Chat

_MAX_SKELETONS = 256


class ChatRenderer:
    def __init__(self, template: ChatTemplate, chat: ChatFormat, control: ControlTokens, turns: TurnFinder) -> None:
        self._template, self._format, self._control, self._turns = template, chat, control, turns
        self._form = chat.form
        self._by_switches: dict[tuple[object, ...], ChatRenderer] = {}
        self._skeletons: dict[tuple[object, ...], TemplateSkeleton | None] = {}

    def __getstate__(self) -> dict[str, Any]:
        # So that a data set's fingerprint does not depend on past use.
        return {**self.__dict__, "_skeletons": {}, "_by_switches": {}}

    def render(
        self, chat: Chat, *, may_split: bool = False, is_too_long: Callable[[str], bool] | None = None
    ) -> list[AnnotatedText]:
        """Render the whole chat as one text; or, if it `may_split`, as several where one would spoil a turn.

        A turn may then get no text if `is_too_long` holds for what stands before it.
        """
        if isinstance(chat, ContinuedChat):
            return list(map(cut_at_mark, self.render(chat.marked())))
        return (self._switched(chat.variables) if chat.variables else self)._render(chat, may_split, is_too_long)

    def _switched(self, variables: Mapping[str, Any]) -> "ChatRenderer":
        """Return a renderer for switches such as `enable_thinking`, which can move a turn's start or hide reasoning."""
        switches = {name: value for name, value in variables.items() if is_switch(value)}
        if (key := tuple(switches.items())) not in self._by_switches:
            template = replace(self._template, variables={**self._template.variables, **switches})
            if (learned := unless_refused(partial(learn_format, template, self._format.markers))) is None:
                return self  # the template needs the chat's other variables too
            if len(self._by_switches) == _MAX_SKELETONS:
                self._by_switches.clear()
            chat = replace(self._format, form=learned.form, headers=learned.headers)
            self._by_switches[key] = ChatRenderer(template, chat, self._control, self._turns.for_format(chat))
        return self._by_switches[key]

    def _render(self, chat: Chat, may_split: bool, is_too_long: Callable[[str], bool] | None) -> list[AnnotatedText]:
        may_split = may_split and not chat.add_generation_prompt
        if plain := self._render_plain(chat, needs_real_ends=may_split):
            return [plain]
        traced = TracedChat(chat, self._template, self._form, self._control, self._turns)
        whole = traced.render(len(chat.messages), is_prompt=chat.add_generation_prompt)
        trained = _trained_turns(chat, whole)
        examples = None
        if may_split:
            is_past_limit = is_too_long and (lambda text: is_too_long(traced.escaper.restore(text)[0]))
            messages = {turn.message for turn in trained}
            examples = split(traced, whole, messages, partial(self._can_be_kept, chat), is_past_limit)
        examples = examples or [ChatExample(whole, trained)]
        texts = [self._annotated(chat, traced.escaper, example, may_split) for example in examples]
        has_images = bool(image_parts(chat.messages))
        ends = [None if each.rendering is whole else each.trained[-1].message for each in examples]
        counts = (len(image_parts(chat.messages[:end])) if has_images else 0 for end in ends)
        return [text._replace(image_count=count) for text, count in zip(texts, counts, strict=True)]

    def _render_plain(self, chat: Chat, *, needs_real_ends: bool) -> AnnotatedText | None:
        """Quickly render a chat of texts that the template writes whole into its usual skeleton, or return None."""
        messages, is_prompt = chat.messages, chat.add_generation_prompt
        if chat.tools or chat.variables or not self._form.takes_as_they_are(messages):
            return None
        roles, markers = [message["role"] for message in messages], self._control.barred_from_users
        key = (is_prompt, *roles)
        if key not in self._skeletons and len(self._skeletons) < _MAX_SKELETONS:
            render = partial(self._template.render, add_generation_prompt=is_prompt)
            self._skeletons[key] = TemplateSkeleton.of(render, roles, markers)
        if not (skeleton := self._skeletons.get(key)):
            return None
        try:
            text = self._template.render(messages, None, is_prompt)
            # Any other marker is one that a text spells, or makes with what stands beside it.
            others, anchors = len(markers.findall(text)) - skeleton.marker_count, skeleton.anchors(messages, text)
            if not anchors or (others and others != trusted_markers(self._control, messages)):
                return None
            turns, ending = self._turns.find(text, messages, anchors, {})
        except TemplateTimeoutError:
            raise
        except TemplateError:
            return None
        trained = [turn for turn in turns if turn.message >= chat.trained_from]
        if (ending and is_prompt) or (needs_real_ends and not all(turn.has_real_end for turn in trained)):
            return None
        content = tuple([message["content"] for message in messages])
        return AnnotatedText(text + ending, (), tuple([turn.span for turn in trained]), True, content)

    def _can_be_kept(self, chat: Chat, loss: Dropped) -> bool:
        """Tell whether a split could keep a piece. It cannot keep reasoning that the template never writes."""
        if loss.kind is not PieceKind.REASONING:
            return True
        return ("tool_calls" in chat.messages[loss.message or 0]) in self._form.reasoning

    def _annotated(
        self, chat: Chat, escaper: ControlTokenEscaper, example: ChatExample, is_split: bool
    ) -> AnnotatedText:
        rendering, trained, skipped_turns = example
        text, spelled, moved = escaper.restore(rendering.text)
        lost: dict[bool, set[str]] = {True: set(), False: set()}  # by whether all of the piece is gone
        taught = set() if chat.add_generation_prompt else {turn.message for turn in trained}
        has_altered_reply = False
        for loss in rendering.losses:
            is_reply = loss.message is not None and chat.messages[loss.message]["role"] == "assistant"
            is_shortened = is_split or loss.kind is PieceKind.REASONING or not loss.is_whole
            if is_reply and is_shortened and loss.message not in taught:
                continue  # a template does that to the turns before the one in hand, and for a server too
            is_earlier = loss.kind is PieceKind.REASONING and loss.message != len(chat.messages) - 1 and not is_split
            name = EARLIER_REASONING if is_earlier and self._can_be_kept(chat, loss) else loss.named(chat.messages)
            lost[loss.is_whole].add(name)
            has_altered_reply |= is_reply and not loss.is_whole
        is_checked = bool(rendering.parts) and self._form.calls.writes_json and PieceKind.CALL.value not in lost[True]
        return AnnotatedText(
            text,
            tuple(sorted([*spelled, *map(moved, rendering.forged)])),
            None if rendering.turns is None else tuple([moved(turn.span) for turn in trained]),
            is_chat=True,
            content=tuple(escaper.content),
            left_out=tuple(sorted(lost[True])),
            altered=tuple(sorted(lost[False])),
            has_garbled_call=is_checked and has_garbled_call(text, map(chat.messages.__getitem__, taught)),
            parts=tuple([(moved(span), name) for span, name in rendering.parts]),
            has_altered_reply=has_altered_reply,
            skipped_turns=skipped_turns,
        )


def chat_renderer(
    template: ChatTemplate, chat: ChatFormat, control: ControlTokens, checkpoint: Checkpoint, spec: TokenSpec
) -> ChatRenderer:
    # A turn is trained up to where generation will stop, so the configured ids count wherever there are any.
    stops = control.among(configured_stop_ids(checkpoint)) or control.among(spec.effective_stop_ids)
    return ChatRenderer(template, chat, control, TurnFinder(chat, stops, stops_known=spec.stop_ids_known))


def _trained_turns(chat: Chat, rendering: Rendering) -> list[AssistantTurn]:
    return [
        turn
        for turn in rendering.turns or ()
        if turn.message >= chat.trained_from and not is_excluded(chat.messages[turn.message])
    ]
