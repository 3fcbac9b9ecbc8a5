"""Tell which keys and columns hold images, audio or video, and refuse those that would be left out."""

import re
from collections.abc import Mapping, Sized
from functools import lru_cache
from typing import Any

from padwise.errors import RecordError
from padwise.messages.values import plain_name

USE_THE_PROCESSOR = "Use the model's processor for it, or remove it"

_SOURCE = r"(_(url|path|file|bytes|base64)s?)?"
_IMAGES = re.compile(rf"(input_)?(image|img)s?{_SOURCE}")
# The names that APIs, data sets and processors give to a part, a key or a column that holds media.
_MEDIA = re.compile(
    rf"(input_|output_)?(image|img|audio|video)s?({_SOURCE}|_(embed|value|feature|grid_thw)s?)"
    r"|pixel_values(_\w+)?|input_(features|values)"
)
_IMAGE_ARRAYS = re.compile(
    r"(?!.*video)((pixel|image|tile|aspect_ratio)_\w+|\w+_(sizes|shapes)|\w*num_(images|patches))"
)


@lru_cache(maxsize=1024)
def is_media_name(name: str) -> bool:
    return bool(_MEDIA.fullmatch(plain_name(name)))


@lru_cache(maxsize=1024)
def is_image_name(name: str) -> bool:
    """Tell whether a key or a column of this name holds images as a user gives them."""
    return bool(_IMAGES.fullmatch(plain_name(name)))


def is_image_array_name(name: str) -> bool:
    """Tell whether processors give this name to an array that they make of images."""
    return bool(_IMAGE_ARRAYS.fullmatch(name)) and not is_image_name(name)


def media_key(values: Mapping[Any, Any]) -> str | None:
    """Return the first key under which `values` holds media. An empty value or a flag is none."""
    return next((key for key, value in values.items() if is_media_name(str(key)) and has_content(value)), None)


def require_no_media(values: Mapping[Any, Any], owner: str) -> None:
    """Raise `RecordError` if a row, a message or a part of one holds media. `owner` begins the error's sentence."""
    if (key := media_key(values)) is not None:
        raise RecordError(f"{owner} has {key!r}, and {why_not_taken(key)}")


def why_not_taken(name: object) -> str:
    """End a sentence about a part or a column of this name, which cannot be encoded."""
    word = plain_name(name)
    if "video" in word:
        return f"padwise takes no video. {USE_THE_PROCESSOR}"
    if "audio" in word or word in ("input_features", "input_values"):
        return f"padwise encodes no audio. {USE_THE_PROCESSOR}"
    return f"padwise takes only text, and images as a chat's parts or in an 'images' column. {USE_THE_PROCESSOR}"


def has_content(value: object) -> bool:
    if isinstance(value, str):
        return value.strip() not in ("", "[]")
    if isinstance(value, int | float | None) or getattr(value, "ndim", None) == 0:
        return False
    return not isinstance(value, Sized) or len(value) > 0
