"""Split a chat into the fewest examples in which each of the assistant's turns is trained whole.

A template may drop the reasoning of earlier turns, or end them with a token that does not stop generation. Such a turn
needs an example that ends before the template does that. Each example starts with what a server would give the model,
and also trains every earlier turn that stands in it whole, after just what a server would have given.

The examples of a chat with n turns hold about n * n / 2 turns in all. So where a length limit would cut all that an
example trains, most such examples are never rendered.
"""

from collections.abc import Callable, Collection
from functools import cache, partial
from typing import NamedTuple

from padwise.checkpoint.chat.template import unless_refused
from padwise.encoding.annotated_text import Span
from padwise.encoding.chat.losses import Dropped
from padwise.encoding.chat.rendering import Rendering, TracedChat
from padwise.encoding.chat.turns import AssistantTurn

_FEW_TURNS = 32  # which are all rendered, so that their lengths can be reported


class ChatExample(NamedTuple):
    """One example of a chat."""

    rendering: Rendering
    trained: list[AssistantTurn]
    skipped_turns: int = 0  # earlier ones that start past the length limit, and got no example


def split(
    chat: TracedChat,
    whole: Rendering,
    trained: Collection[int],
    can_be_kept: Callable[[Dropped], bool],
    is_too_long: Callable[[str], bool] | None = None,
) -> list[ChatExample] | None:
    """Split a chat for the messages in `trained`, in the chat's order. Return None if no turn would gain by it.

    A turn may be skipped if `is_too_long` holds for the text before it.
    """

    # A template may refuse the start of a chat that it takes whole, such as a greeting before any question.
    @cache
    def ending_with(message: int) -> Rendering:
        rendering = unless_refused(partial(chat.render, message + 1))
        return rendering if rendering and rendering.turns_of(message) else whole

    @cache
    def served_before(message: int) -> str | None:
        return unless_refused(partial(chat.prompt_text, message))

    def flaws_of(rendering: Rendering, message: int) -> set[object]:
        flaws: set[object] = {loss for loss in rendering.losses_of(message) if can_be_kept(loss)}
        return flaws if rendering.turns_of(message)[0].has_real_end else flaws | {"ending"}

    def is_whole(rendering: Rendering, message: int) -> bool:
        return not (flaws := flaws_of(rendering, message)) or flaws <= flaws_of(ending_with(message), message)

    def is_as_served(rendering: Rendering, message: int) -> bool:
        prompt = served_before(message)
        return prompt is None or prompt.startswith(rendering.text[: rendering.turns_of(message)[0].context_end])

    def past_limit(rendering: Rendering, messages: list[int]) -> list[int]:
        """Find the messages from the first that starts past the limit, both in `rendering` and in its own example.

        A template shortens a turn only as later ones come, so no later message's own example can start it sooner.
        """
        if is_too_long is None or len(messages) <= _FEW_TURNS or not is_too_long(rendering.text):
            return []
        index = 0
        while index < len(messages):
            message = messages[index]
            if is_too_long(_text_before(message, rendering)) and is_too_long(
                _text_before(message, ending_with(message))
            ):
                return messages[index:]
            index += 1 + index // 4
        return []

    if all(is_whole(whole, message) for message in trained):
        return None
    examples: list[ChatExample] = []
    waiting = set(trained)
    while waiting:
        rendering = ending_with(last := max(waiting))
        if not is_as_served(rendering, last):
            rendering = _spliced(chat.render(last, is_prompt=True), rendering, rendering.turns_of(last)[0])
        skipped = past_limit(rendering, sorted(waiting - {last}))
        waiting.difference_update(skipped)
        earlier = waiting.intersection(turn.message for turn in rendering.turns or ()) - {last}
        taught = {last, *(each for each in earlier if is_whole(rendering, each) and is_as_served(rendering, each))}
        turns = [turn for turn in rendering.turns or () if turn.message in taught]
        examples.append(ChatExample(rendering, turns, len(skipped)))
        waiting -= taught
    return examples[::-1]


def _text_before(message: int, rendering: Rendering) -> str:
    turns = rendering.turns_of(message)
    return rendering.text[: turns[0].context_end] if turns else ""


def _spliced(prompt: Rendering, answered: Rendering, turn: AssistantTurn) -> Rendering:
    """Join the prompt and the turn. Some templates take away from the prompt once they are given its answer.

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
