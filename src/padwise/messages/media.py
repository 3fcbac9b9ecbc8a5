"""Refuse images, audio and video, wherever a chat or a row holds them.

A template writes one placeholder for an image, which the model's processor then replaces with many. Without the
processor, both the ids and the model's other inputs would be wrong.
"""

import re
from collections.abc import Mapping, Sized
from functools import lru_cache
from typing import Any

from padwise.errors import RecordError
from padwise.messages.values import plain_name

TEXT_ONLY = "padwise handles only text. Use the model's processor for it, or remove it"

# The names that APIs, data sets and processors give to a part, a key or a column that holds media.
_MEDIA = re.compile(
    r"(input_|output_)?(image|img|audio|video)s?(_(url|path|file|bytes|base64|embed|value|feature|grid_thw)s?)?"
    r"|pixel_values(_\w+)?|input_(features|values)"
)


@lru_cache(maxsize=1024)
def is_media_name(name: str) -> bool:
    return bool(_MEDIA.fullmatch(plain_name(name)))


def media_key(values: Mapping[Any, Any]) -> str | None:
    """Return the first key under which `values` holds media. An empty value or a flag is none."""
    return next((key for key, value in values.items() if is_media_name(str(key)) and _has_content(value)), None)


def require_no_media(values: Mapping[Any, Any], owner: str) -> None:
    """Raise `RecordError` if a row, a message or a part of one holds media. `owner` begins the error's sentence."""
    if (key := media_key(values)) is not None:
        raise RecordError(f"{owner} has {key!r}, and {TEXT_ONLY}")


def _has_content(value: object) -> bool:
    if isinstance(value, str):
        return value.strip() not in ("", "[]")
    if isinstance(value, int | float | None) or getattr(value, "ndim", None) == 0:
        return False
    return not isinstance(value, Sized) or len(value) > 0
