"""Write as JSON any value that a data file can hold."""

import base64
import json
import math
from datetime import date, time
from typing import Any


def as_json(value: Any, *, ensure_ascii: bool = True) -> str:
    try:
        return json.dumps(value, ensure_ascii=ensure_ascii, allow_nan=False, default=as_plain_text)
    except (TypeError, ValueError):
        return json.dumps(_within_json(value), ensure_ascii=ensure_ascii, default=as_plain_text)


def as_plain_text(value: Any) -> str:
    """Write a date or a time in ISO 8601, bytes in base64, and anything else, such as a decimal, as it prints."""
    if isinstance(value, date | time):
        return value.isoformat()
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)


def _within_json(value: Any) -> Any:
    """Replace what JSON lacks: NaN, infinity, and keys that are no texts, such as an Arrow map's dates or bytes."""
    if isinstance(value, dict):
        return {as_plain_text(key): _within_json(item) for key, item in value.items()}
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else json.dumps(value)
    return list(map(_within_json, value)) if isinstance(value, list) else value
