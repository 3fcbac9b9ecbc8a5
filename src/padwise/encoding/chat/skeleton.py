"""Find the anchors of a plain chat from what the template wrote around earlier chats with the same roles."""

from collections.abc import Sequence
from dataclasses import dataclass

from padwise.checkpoint.chat.template import Message
from padwise.encoding.chat.anchors import TAG, Place, Render, places_of, render_tagged


@dataclass(frozen=True)
class TemplateSkeleton:
    """What a template writes around the texts of a plain chat, which is the same for all chats with the same roles.

    Checking a rendering against it finds the anchors without a second rendering.
    """

    start: str
    slots: tuple[tuple[Place, str], ...]  # each text's place, and what follows it

    @staticmethod
    def of(render: Render, roles: Sequence[str]) -> "TemplateSkeleton | None":
        blank = [{"role": role, "content": ""} for role in roles]
        start, *rest = TAG.split(render_tagged(render, blank, places_of(blank)) or "")
        places = [Place(int(number) // 2, False) for number in rest[0::2]]
        return (
            TemplateSkeleton(start, tuple(zip(places, rest[1::2], strict=True)))
            if sorted(places) == places_of(blank)
            else None
        )

    def anchors(self, messages: Sequence[Message], text: str) -> dict[Place, int] | None:
        """None unless `text` is this skeleton around the messages' texts, each whole or trimmed."""
        anchors, at = {}, len(self.start)
        for place, following in self.slots:
            content = messages[place.message]["content"]
            if not (text.startswith(content, at) and text.startswith(following, at + len(content))):
                content = content.strip()
                if not (text.startswith(content, at) and text.startswith(following, at + len(content))):
                    return None
            anchors[place] = at + len(content.rstrip())
            at += len(content) + len(following)
        return anchors if at == len(text) and text.startswith(self.start) else None
