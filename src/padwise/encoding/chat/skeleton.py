"""Find the anchors of a plain chat from what the template wrote around earlier chats with the same roles."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from padwise.encoding.chat.anchors import TAG, Place, Render, places_of, render_tagged
from padwise.messages.message import Message


@dataclass(frozen=True)
class TemplateSkeleton:
    """What a template writes around the texts of a plain chat, which is the same for all chats with the same roles.

    Checking a rendering against it finds the anchors without a second rendering.
    """

    start: str
    slots: tuple[tuple[Place, str], ...]  # each text's place, and what follows it
    marker_count: int

    @staticmethod
    def of(render: Render, roles: Sequence[str], markers: re.Pattern[str]) -> "TemplateSkeleton | None":
        blank = [{"role": role, "content": ""} for role in roles]
        start, *rest = TAG.split(render_tagged(render, blank, places_of(blank)) or "")
        places = [Place(int(number) // 2, False) for number in rest[0::2]]
        if sorted(places) != places_of(blank):
            return None
        marker_count = sum(len(markers.findall(text)) for text in (start, *rest[1::2]))
        return TemplateSkeleton(start, tuple(zip(places, rest[1::2], strict=True)), marker_count)

    def anchors(self, messages: Sequence[Message], text: str) -> dict[Place, int] | None:
        """Find the anchors, or return None unless `text` is this skeleton around the texts, each whole or trimmed."""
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
