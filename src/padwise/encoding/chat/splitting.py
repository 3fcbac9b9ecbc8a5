"""Split a chat into the fewest examples in which each of the assistant's turns is trained whole.

A template may drop the reasoning of earlier turns, or end them with a token that does not stop generation. Such a turn
needs an example that ends before the template does that. Each example starts with what a server would give the model,
and also trains every earlier turn that stands in it whole, after just what a server would have given.
"""

from collections.abc import Callable, Collection
from functools import cache, partial
from typing import TypeVar

from padwise.encoding.annotated_text import Span
from padwise.encoding.chat.losses import Loss
from padwise.encoding.chat.rendering import Rendering, TracedChat
from padwise.encoding.chat.turns import Turn
from padwise.errors import TemplateError, TemplateTimeoutError

_Rendered = TypeVar("_Rendered")
Part = tuple[Rendering, list[Turn]]  # an example, and the turns that it trains


def split(
    chat: TracedChat, whole: Rendering, trained: Collection[int], can_be_kept: Callable[[Loss], bool]
) -> list[Part] | None:
    """For the messages in `trained`, in the chat's order. None if no turn would gain by it."""

    @cache
    def ending_with(message: int) -> Rendering:
        rendering = _unless_refused(partial(chat.render, message + 1))
        return rendering if rendering and rendering.turns_of(message) else whole

    @cache
    def served_before(message: int) -> str | None:
        return _unless_refused(partial(chat.prompt_text, message))

    def flaws_of(rendering: Rendering, message: int) -> set[object]:
        flaws: set[object] = {loss for loss in rendering.losses if loss.message == message and can_be_kept(loss)}
        return flaws if rendering.turns_of(message)[0].has_real_end else flaws | {"ending"}

    def is_whole(rendering: Rendering, message: int) -> bool:
        return not (flaws := flaws_of(rendering, message)) or flaws <= flaws_of(ending_with(message), message)

    def is_as_served(rendering: Rendering, message: int) -> bool:
        prompt = served_before(message)
        return prompt is None or prompt.startswith(rendering.text[: rendering.turns_of(message)[0].context_end])

    if all(is_whole(whole, message) for message in trained):
        return None
    parts: list[Part] = []
    waiting = set(trained)
    while waiting:
        rendering = ending_with(last := max(waiting))
        if not is_as_served(rendering, last):
            rendering = _spliced(chat.render(last, is_prompt=True), rendering, rendering.turns_of(last)[0])
        earlier = waiting.intersection(turn.message for turn in rendering.turns or ()) - {last}
        taught = {last, *(each for each in earlier if is_whole(rendering, each) and is_as_served(rendering, each))}
        parts.append((rendering, [turn for turn in rendering.turns or () if turn.message in taught]))
        waiting -= taught
    return parts[::-1]


def _unless_refused(render: Callable[[], _Rendered]) -> _Rendered | None:
    """A template may refuse the start of a chat that it takes whole, such as a greeting before any question."""
    try:
        return render()
    except TemplateTimeoutError:
        raise
    except TemplateError:
        return None


def _spliced(prompt: Rendering, answered: Rendering, turn: Turn) -> Rendering:
    """The prompt, then the turn. Some templates take away from the prompt once they are given its answer.

    The two are joined where the prompt's last text ends in each.
    """
    place = max(prompt.anchors, key=prompt.anchors.__getitem__, default=None)
    if place is None or answered.anchors.get(place, len(answered.text)) > turn.context_end:
        return answered
    cut, joint = prompt.anchors[place], answered.anchors[place]
    shift = cut - joint

    def moved(span: Span) -> Span:
        return span[0] + shift, span[1] + shift

    before = [each for each in prompt.turns or () if each.span[1] <= cut]
    unfinished = {each.message for each in prompt.turns or () if each.span[1] > cut}
    later = [each for each in answered.turns or () if each.span[0] >= joint]
    return Rendering(
        prompt.text[:cut] + answered.text[joint:],
        [
            *(each for each in before if each.message not in unfinished),
            *(each._replace(span=moved(each.span), context_end=each.context_end + shift) for each in later),
        ],
        {},
        [
            *(span for span in prompt.forged if span[0] < cut),
            *(moved(span) for span in answered.forged if span[0] >= joint),
        ],
        {*prompt.losses, *(loss for loss in answered.losses if (loss.message or 0) >= turn.message)},
        [*prompt.parts, *((moved(span), name) for span, name in answered.parts if span[0] >= joint)],
    )
