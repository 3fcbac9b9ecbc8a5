"""Put a row's images into its chats."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from padwise.errors import ImageError
from padwise.messages.images import image_parts, listed_images, with_images
from padwise.messages.media import has_content, is_image_name, why_not_taken
from padwise.messages.values import plain_name
from padwise.records.cells import Cells
from padwise.records.record import Chat, Exchange, Group, Preference, Record, as_chat, has_images, sequences_of


def with_images_of_row(record: Record, cells: Cells, folder: str | None) -> Record:
    """Return the record with its images. `folder` is the data file's. A text keeps none, as a caption needs none."""
    if not isinstance(sequences_of(record)[0], Exchange | Chat):
        return record
    column = _images_in(cells) if len(cells.used) < len(cells.row) else None
    if column is None and not has_images(record):
        return record

    def filled(sequence: Any) -> Any:
        chat = as_chat(sequence) if isinstance(sequence, Exchange) else sequence
        messages = with_images(chat.messages, column, folder)
        return replace(chat, messages=messages) if image_parts(messages) else sequence

    return _each_sequence(record, filled)


def require_no_other_images(unused: Mapping[str, Any]) -> None:
    """Raise `ImageError` for a column that holds an image under some other name, as `datasets` stores one."""
    for name, value in unused.items():
        first = value[0] if isinstance(value, list) else value
        if hasattr(first, "getbands") or (isinstance(first, Mapping) and first.keys() == {"bytes", "path"}):
            raise ImageError(f"it has {name!r}, and {why_not_taken(name)}")


def _images_in(cells: Cells) -> list[Any] | None:
    """Read the column of images. Beside `image` or `images`, one such as `image_url` only says where they are from."""
    names = [
        name for name in cells.columns if is_image_name(str(name)) and not isinstance(cells.row[name], int | float)
    ]
    filled = [name for name in names if has_content(cells.row[name])]
    chosen = [name for name in filled if plain_name(name) in ("image", "images")] or filled
    if len(chosen) > 1:
        raise ImageError(f"it has images in both {chosen[0]!r} and {chosen[1]!r}. Put them into one list, in order")
    values = {name: cells.get(name) for name in names}
    return listed_images(values[chosen[0]], chosen[0]) if chosen else [] if names else None


def _each_sequence(record: Record, change: Callable[[Any], Any]) -> Record:
    if isinstance(record, Preference):
        return replace(record, chosen=change(record.chosen), rejected=change(record.rejected))
    changed: Record = (
        replace(record, sequences=tuple(map(change, record.sequences))) if isinstance(record, Group) else change(record)
    )
    return changed
