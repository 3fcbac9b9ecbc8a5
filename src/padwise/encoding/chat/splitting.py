"""Split a chat into the fewest examples in which each of the assistant's turns is trained whole.

A template may drop the reasoning of earlier turns, or end them with a token that does not stop generation. Such a turn
needs an example that ends before the template does that. Each example starts with what a server would give the model,
and also trains every earlier turn that stands in it whole, after just what a server would have given.
"""

from collections.abc import Callable, Sequence
from functools import cache

from padwise.encoding.annotated_text import Span
from padwise.encoding.chat.losses import Loss
from padwise.encoding.chat.rendering import Rendering, TracedChat
from padwise.encoding.chat.turns import Turn
from padwise.errors import TemplateError, TemplateTimeoutError

Part = tuple[Rendering, list[Turn]]  # an example, and the turns that it trains


def flaws_of(rendering: Rendering, message: int, can_be_kept: Callable[[Loss], bool]) -> set[object]:
    """What one of the assistant's messages lacks in a rendering."""
    flaws: set[object] = {loss for loss in rendering.losses if loss.message == message and can_be_kept(loss)}
    if not all(turn.has_real_end for turn in rendering.turns_of(message)):
        flaws.add("ending")
    return flaws


def split(
    chat: TracedChat, whole: Rendering, trained: Sequence[Turn], can_be_kept: Callable[[Loss], bool]
) -> list[Part] | None:
    """In the chat's order. None if no turn would gain by it."""

    @cache
    def ending_with(message: int) -> Rendering:
        return chat.render(message + 1)

    @cache
    def served_before(message: int) -> str | None:
        try:
            return chat.prompt_text(message)
        except TemplateTimeoutError:
            raise
        except TemplateError:  # such as for a prompt of no messages, which no server is asked for
            return None

    def is_whole(rendering: Rendering, turn: Turn) -> bool:
        return all(
            not (flaws := flaws_of(rendering, each, can_be_kept))
            or flaws <= flaws_of(ending_with(turn.messages[-1]), each, can_be_kept)
            for each in turn.messages
        )

    def is_as_served(rendering: Rendering, turn: Turn) -> bool:
        prompt = served_before(turn.messages[0])
        return prompt is None or prompt.startswith(rendering.text[: turn.context_end])

    if all(is_whole(whole, turn) for turn in trained):
        return None
    parts: list[Part] = []
    waiting = {message for turn in trained for message in turn.messages}
    while waiting:
        rendering = ending_with(last := max(waiting))
        if (own := rendering.turns_of(last)) and not is_as_served(rendering, own[0]):
            rendering = _spliced(chat.render(own[0].messages[0], is_prompt=True), rendering, own[0])
        candidates = [turn for turn in rendering.turns or () if waiting.issuperset(turn.messages)]
        left = [
            turn
            for turn in candidates
            if last not in turn.messages and not (is_whole(rendering, turn) and is_as_served(rendering, turn))
        ]
        left_messages = {message for turn in left for message in turn.messages}
        turns = [turn for turn in candidates if left_messages.isdisjoint(turn.messages)]
        if not any(last in turn.messages for turn in turns):
            raise TemplateError(f"the chat template leaves out message {last + 1} when the chat ends with it")
        waiting -= {message for turn in turns for message in turn.messages}
        parts.append((rendering, turns))
    return parts[::-1]


def _spliced(prompt: Rendering, answered: Rendering, turn: Turn) -> Rendering:
    """The prompt, then the turn. Some templates take away from the prompt once they are given its answer."""
    if prompt.turns is None or any(earlier.span[1] > prompt.last_anchor for earlier in prompt.turns):
        return answered
    cut, shift, first = prompt.last_anchor, prompt.last_anchor - turn.context_end, turn.messages[0]

    def moved(span: Span) -> Span:
        return span[0] + shift, span[1] + shift

    later = [each for each in answered.turns or () if each.span[0] >= turn.context_end]
    return Rendering(
        prompt.text[:cut] + answered.text[turn.context_end :],
        [
            *prompt.turns,
            *(each._replace(span=moved(each.span), context_end=each.context_end + shift) for each in later),
        ],
        answered.last_anchor + shift,
        [
            *(span for span in prompt.forged if span[0] < cut),
            *(moved(span) for span in answered.forged if span[0] >= turn.context_end),
        ],
        {*prompt.losses, *(loss for loss in answered.losses if (loss.message or 0) >= first)},
        [*prompt.parts, *((moved(span), name) for span, name in answered.parts if span[0] >= turn.context_end)],
    )
