"""What a Parquet file of packed rows says about itself."""

import json
from typing import Any

from padwise.errors import DataError

FORMAT_VERSION = 1
_KEY = b"padwise"


def metadata(**facts: object) -> dict[bytes, bytes]:
    return {_KEY: json.dumps({"format_version": FORMAT_VERSION, **facts}).encode()}


def require_known_version(schema: Any) -> None:
    version = json.loads((schema.metadata or {}).get(_KEY, "{}")).get("format_version", FORMAT_VERSION)
    if version > FORMAT_VERSION:
        raise DataError(
            f"it has packed format {version}, and this padwise reads up to {FORMAT_VERSION}. Upgrade padwise"
        )
