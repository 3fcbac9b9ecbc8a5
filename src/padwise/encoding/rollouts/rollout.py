"""`Rollout`: a chat whose ids only grow, and whose labels are exactly what was sampled."""

import copy
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from padwise.batch_keys import IGNORE_INDEX
from padwise.checkpoint.chat.template import unless_refused
from padwise.encoding.annotated_text import AnnotatedText
from padwise.encoding.example import Example
from padwise.encoding.replies.stream import as_ids
from padwise.encoding.rollouts.bridge import Bridges
from padwise.encoding.rollouts.history import History
from padwise.errors import PadwiseError, PadwiseWarning, RecordError
from padwise.messages.images import image_parts
from padwise.messages.message import REASONING, Message, call_ids_in
from padwise.messages.normaliser import Normaliser
from padwise.records.record import Chat

_REWRITES = (
    "The chat template writes this chat's earlier turns otherwise than they were sampled, as by dropping their "
    "reasoning. The rollout keeps what was sampled. For what a server would give the model, train on this rollout as "
    "it is, and go on with a new one from its messages."
)
_ENDING = 8  # tokens, enough to show how a reply ends


class Limit(NamedTuple):
    """The most tokens in an example, and whether a longer one is cut or refused."""

    tokens: int | None
    cuts: bool


class Rollout:
    """A chat that grows by sampled replies. `SafeTokenizer.rollout` starts one.

    Call `add_reply` and `add_messages` in turn. A call that raises leaves the rollout as it was.

    Args:
        bridges: Writes what stands between the model's replies.
        chat: What the first reply answers.
        limit: The length of `example`.
        allow_dropped: Warn, and do not raise, if the template drops a piece of a message.
    """

    def __init__(self, bridges: Bridges, chat: Chat, limit: Limit, *, allow_dropped: bool) -> None:
        self._bridges, self._chat, self._limit, self._allow_dropped = bridges, chat, limit, allow_dropped
        self._encoder = encoder = bridges.encoder
        _require_prompt(chat.messages)
        plan = encoder.plan(chat, training=False)
        self._require_whole(plan.texts[0])
        self._ids = encoder.example(plan).input_ids
        self._labels = [IGNORE_INDEX] * len(self._ids)
        self._messages: list[Message] = list(chat.messages)
        self._history = History.of(
            chat.messages, encoder.replies.syntax.reasoning, keeps_all=self._bridges.counts_turns
        )
        self._call_ids = set(call_ids_in(chat.messages))
        self._prompt_start, self._reply_start = 0, len(self._ids)
        self._is_rewritten = self._ends_in_call = False

    @property
    def input_ids(self) -> list[int]:
        """What to sample from next. It always begins with what it was before."""
        return list(self._ids)

    @property
    def messages(self) -> list[dict[str, Any]]:
        """The chat so far, with each reply as it was parsed."""
        return [copy.deepcopy(dict(each)) for each in self._messages]

    @property
    def is_rewritten(self) -> bool:
        """Whether the template would now write earlier turns otherwise, as one does that drops their reasoning.

        A new rollout from `messages` then has the ids that a server would use.
        """
        return self._is_rewritten

    def add_reply(self, token_ids: Any) -> dict[str, Any]:
        """Append sampled ids as they are, and return them as a message, as `parse_reply` would.

        After a reply that was cut off, more ids go on with the same message.

        Args:
            token_ids: The reply without its prompt, and with its stop id if it has one. Pads after that are left out.
        """
        if isinstance(token_ids, str):
            raise PadwiseError("add_reply takes the sampled ids, since a text would have to be tokenized again.")
        if not (new := self._without_pads(as_ids(token_ids, "A reply"))):
            raise PadwiseError("The reply has no ids. Give those that were sampled, with the stop id.")
        if self._has_stopped:
            raise PadwiseError("The last reply has ended. Call add_messages with a result or a user's turn first.")
        if len(new) >= len(self._ids) > _ENDING and new[: len(self._ids)] == self._ids:
            raise PadwiseError("These ids begin with the prompt. Give only those that were sampled after it.")
        self._encoder.require_embeddings(new)
        prompt, begun = self._ids[self._prompt_start : self._reply_start], self._ids[self._reply_start :]
        stream = self._encoder.replies.stream(self._chat.tools, prompt, taken_ids=self._call_ids)
        stream.feed(begun + new)
        stream.finish()
        self._messages[len(self._messages) - bool(begun) :] = [copy.deepcopy(stream.message)]
        self._ends_in_call = stream.ends_in_call
        self._ids += new
        self._labels += new
        return stream.message

    def add_messages(self, messages: Sequence[Any]) -> None:
        """Append what answers the last reply, and then the next generation prompt, as the template writes them.

        A reply that was cut off is closed first, with tokens that are not trained.

        Args:
            messages: All the tools' results, a user's turn, or both. Text that spells a control token stays text.
        """
        if len(self._ids) == self._reply_start:
            raise PadwiseError(
                "The ids end in a generation prompt, which cannot be taken back. "
                "Call add_reply first, and give all the results of one reply in one list."
            )
        new = Normaliser().messages([messages] if isinstance(messages, Mapping) else messages, "messages")
        if any(each["role"] == "assistant" for each in new):
            raise PadwiseError("add_messages takes no assistant's message. Give its sampled ids to add_reply.")
        _require_prompt(new)
        earlier, reply = self._history.messages, self._messages[-1]
        bridge = self._bridges.render(self._chat, earlier, reply, new)
        self._require_whole(bridge.annotated)
        sampled = self._encoder.pipeline.backend.decode(self._ids[self._reply_start :], skip_special_tokens=False)
        start = self._bridges.start_after(
            bridge, sampled, has_stopped=self._has_stopped, ends_in_call=self._ends_in_call
        )
        ids = self._bridges.ids_from(bridge, start)
        if not self._is_rewritten and self._rewrites(earlier, reply, new, sampled + bridge.annotated.text[start:]):
            warnings.warn(_REWRITES, PadwiseWarning, stacklevel=2)
            self._is_rewritten = True

        self._history = self._history.with_round((reply, *new))
        self._messages += new
        self._call_ids |= call_ids_in([reply])
        self._prompt_start = max(len(self._ids) - _ENDING, 0)
        self._ids += ids
        self._labels += [IGNORE_INDEX] * len(ids)
        self._reply_start = len(self._ids)

    def example(self) -> Example:
        """Return the ids so far, with labels that are the sampled ids and -100 elsewhere."""
        limit, over = self._limit.tokens, max(len(self._ids) - (self._limit.tokens or len(self._ids)), 0)
        if over and not self._limit.cuts:
            raise RecordError(
                f"it is {over:,} tokens longer than the max_length of {limit:,}. "
                "Raise max_length, or pass overflow='truncate'"
            )
        return Example(self._ids[:limit], labels=self._labels[:limit], truncated=over)

    def copy(self) -> "Rollout":
        """Return a rollout that goes on from here by itself, as each sample of a group does."""
        other = object.__new__(Rollout)
        vars(other).update({name: copy.copy(v) if isinstance(v, list | set) else v for name, v in vars(self).items()})
        return other

    def __copy__(self) -> "Rollout":
        return self.copy()

    def __deepcopy__(self, memo: Any) -> "Rollout":
        return self.copy()

    @property
    def _has_stopped(self) -> bool:
        return len(self._ids) > self._reply_start and self._ids[-1] in self._encoder.replies.stop_ids

    def _without_pads(self, ids: list[int]) -> list[int]:
        """Take off the pads that a batch has put after a reply's stop id."""
        pad, stops, end = self._encoder.spec.pad, self._encoder.replies.stop_ids, len(ids)
        filler = ids[-1] if ids and (ids[-1] in stops or (pad and ids[-1] == pad.id)) else None
        while end and ids[end - 1] == filler:
            end -= 1
        return ids[:end] if end and ids[end - 1] in stops else ids[: end + 1] if filler in stops else ids

    def _rewrites(self, earlier: Sequence[Message], reply: Message, new: Sequence[Message], added: str) -> bool:
        """Tell whether the template changes its own earlier text. How a model spaces its JSON does not count."""

        def text(messages: Sequence[Message], *, is_prompt: bool) -> str | None:
            chat = replace(self._chat, messages=messages, add_generation_prompt=is_prompt)
            return unless_refused(lambda: self._encoder.plan(chat, training=False).texts[0].text)

        before, now = text(earlier, is_prompt=True), text([*earlier, reply, *new], is_prompt=True)
        if before is None or now is None or not now.startswith(before):
            return True
        if now == before + added:
            return False
        last = text([*earlier, reply], is_prompt=False)
        return last is None or not now.startswith(last.rstrip()) or reply.get(REASONING, "").strip() not in now

    def _require_whole(self, annotated: AnnotatedText) -> None:
        if not self._allow_dropped:
            annotated.require_whole(", or pass allow_dropped=True")
        for lost in annotated.left_out:
            warnings.warn(f"The chat template leaves out {lost}.", PadwiseWarning, stacklevel=3)


def _require_prompt(messages: Sequence[Message]) -> None:
    if image_parts(messages):
        raise RecordError("it has an image, and a rollout takes only text. Encode the chat with encode_chat")
    if messages[-1]["role"] == "assistant":
        raise RecordError("its last message is the assistant's, so there is nothing to answer. Add what answers it")
