"""A chat's images, as parts of its messages. Nothing here opens one.

An image's part is {"type": "image", "image": ImageSource}. Until a row's column has filled it, it may lack the source.
"""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

from padwise.errors import ImageError, PlaceholderError
from padwise.messages.media import has_content, is_image_name
from padwise.messages.message import Message, is_image_part, is_text_part
from padwise.messages.values import as_nested
from padwise.wording import count

TAG = "<image>"  # where LLaMA-Factory, ms-swift and LLaVA's data put an image of the row's column
_SOURCE_KEYS = ("image", "image_url", "bytes", "url", "path", "source", "data", "base64", "value")
PART_KEYS = {*_SOURCE_KEYS, "type", "text", "index", "detail", "mimeType", "mime_type", "cache_control"}


@dataclass(frozen=True, eq=False)
class ImageSource:
    """A path, an address, a data URL, a file's bytes, a PIL image or an array."""

    value: Any = field(repr=False)
    folder: str | None = None  # that of the data file, where a relative path starts

    def is_same(self, other: "ImageSource") -> bool:
        """Tell whether two sources are known to be one image, without opening them."""
        return self.value is other.value or (isinstance(self.value, str | bytes) and self.value == other.value)

    def __str__(self) -> str:
        is_name = isinstance(self.value, str) and len(self.value) < 300 and not self.value.startswith("data:")
        return f" ({self.value})" if is_name else ""


def image_part(given: Any) -> dict[str, Any]:
    """Read an image, bare or in any API's object around it."""
    index = given.get("index") if isinstance(given, Mapping) else None  # in the row's column
    while isinstance(given, Mapping):
        if given.get("file_id"):
            raise ImageError("it has an image that only an API can find, by its file_id. Give the image itself")
        given = next((given[key] for key in _SOURCE_KEYS if has_content(given.get(key))), None)
    if given is None:
        return {"type": "image", **({} if index is None else {"index": index})}
    if isinstance(given, ImageSource):
        return {"type": "image", "image": given}
    return {"type": "image", "image": ImageSource(os.fspath(given) if isinstance(given, os.PathLike) else given)}


def holds_image(part: Mapping[str, Any]) -> bool:
    """Tell whether a part of a message, as a user wrote it, is an image's."""
    return is_image_name(str(part["type"])) if "type" in part else has_content(part.get("image"))


def listed_images(value: Any, column: str) -> list[Any]:
    """List the images in a column, which holds one or several."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        value = as_nested(value, column)
    if str(getattr(value, "dtype", "")).startswith(("object", "<U")) or getattr(value, "ndim", 0) == 4:
        value = list(value)
    return list(value) if isinstance(value, list | tuple) else [value] if has_content(value) else []


def image_parts(messages: Sequence[Message]) -> list[dict[str, Any]]:
    lists = (content for message in messages if type(content := message.get("content")) is list)
    return [part for content in lists for part in content if is_image_part(part)]


def with_images(messages: Sequence[Message], column: Sequence[Any] | None, folder: str | None = None) -> list[Message]:
    """Give each image's part its source, from the row's `column` where it has none. Raises unless their numbers match.

    In a chat with no such parts, the column's images take the places of its tags, or else open the first question.
    """
    if column is not None and not image_parts(messages):
        messages = _with_places(messages, len(column))
    parts = image_parts(messages)
    waiting = iter(_for_empty_parts(parts, column or ()))

    def filled(part: Any) -> Any:
        if not is_image_part(part):
            return part
        if (source := (part if "image" in part else image_part(next(waiting))).get("image")) is None:
            raise ImageError("one of its images is empty. Give it a path or its bytes")
        return image_part(ImageSource(source.value, folder))

    for number, message in enumerate(messages, 1):
        if message["role"] == "assistant" and image_parts([message]):
            raise ImageError(f"message {number} is the assistant's and has an image, which a model cannot write")
    return [
        {**each, "content": list(map(filled, each["content"]))} if image_parts([each]) else each for each in messages
    ]


def _for_empty_parts(parts: Sequence[Mapping[str, Any]], column: Sequence[Any]) -> Sequence[Any]:
    """Return the column's images, in the order of the parts that have none of their own."""
    empty = [part for part in parts if "image" not in part]
    if len(column) != len(empty or (parts if column else ())):
        raise _mismatch(count(len(empty or parts), "image part"), len(column))
    if not empty:  # The column can only repeat the parts' images.
        for number, (part, given) in enumerate(zip(parts, column, strict=False), 1):
            sources = [each.get("image") for each in (part, image_part(given))]
            if len({PurePath(each.value).name for each in sources if each and str(each)}) > 1:
                raise ImageError(f"image {number} is one in its message and another in its column. Keep only one")
        return ()
    order = [part.get("index", number) for number, part in enumerate(empty)]
    if not all(isinstance(each, int) for each in order) or sorted(order) != list(range(len(column))):
        raise PlaceholderError("the indexes of its image parts do not name each image once. Count them from 0")
    return [column[each] for each in order]


def _with_places(messages: Sequence[Message], images: int) -> Sequence[Message]:
    asked = {index: _parts(each) for index, each in enumerate(messages) if each["role"] != "assistant"}
    tags = sum(part["text"].count(TAG) for parts in asked.values() for part in parts)
    if tags not in (0, images):
        raise _mismatch(
            count(tags, f"{TAG} tag"), images, " If a tag is meant as text, remove the column, or use parts."
        )
    placed = list(messages)
    for index, parts in asked.items():
        if any(TAG in part["text"] for part in parts):
            placed[index] = {**messages[index], "content": [each for part in parts for each in _split(part["text"])]}
    if images and not tags:
        if (first := next((index for index in asked if messages[index]["role"] == "user"), None)) is None:
            raise ImageError("it has images, and no message of a user's to put them in")
        placed[first] = {**messages[first], "content": [*[image_part(None)] * images, *asked[first]]}
    return placed


def _parts(message: Message) -> list[dict[str, Any]]:
    content = message.get("content")
    if isinstance(content, str):
        return [{"type": "text", "text": content}] if content else []
    return content if isinstance(content, list) and all(map(is_text_part, content)) else []


def _split(text: str) -> list[dict[str, Any]]:
    parts: list[dict[str, Any]] = []
    for index, piece in enumerate(text.split(TAG)):
        parts += [image_part(None)] if index else []
        parts += [{"type": "text", "text": piece}] if piece else []
    return parts


def _mismatch(places: str, images: int, hint: str = "") -> PlaceholderError:
    return PlaceholderError(
        f"it has {places} and {count(images, 'image')}.{hint} Give it one image for each placeholder"
    )
