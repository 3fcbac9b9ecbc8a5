"""Write as JSON any value that a data file can hold."""

import base64
import json
from datetime import date, time
from typing import Any


def as_json(value: Any, *, ensure_ascii: bool = True) -> str:
    try:
        return json.dumps(value, ensure_ascii=ensure_ascii, default=as_plain_text)
    except TypeError:  # the keys of an Arrow map may be dates or bytes
        return json.dumps(_with_text_keys(value), ensure_ascii=ensure_ascii, default=as_plain_text)


def as_plain_text(value: Any) -> str:
    """A date or a time in ISO 8601, bytes in base64, and anything else, such as a decimal, as it prints."""
    if isinstance(value, date | time):
        return value.isoformat()
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)


def _with_text_keys(value: Any) -> Any:
    if isinstance(value, dict):
        return {as_plain_text(key): _with_text_keys(item) for key, item in value.items()}
    return list(map(_with_text_keys, value)) if isinstance(value, list) else value
