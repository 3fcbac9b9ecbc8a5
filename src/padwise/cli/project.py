"""Settings under `[tool.padwise]` in the nearest pyproject.toml."""

import sys
from pathlib import Path

from padwise.errors import PadwiseError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


def ignored_rules(start: Path, flags: list[str] | None) -> list[str]:
    """Those of the project that `start` is in, and those that `--ignore` names."""
    return [*_configured(start), *(name.strip() for names in flags or () for name in names.split(","))]


def _configured(start: Path) -> list[str]:
    from padwise.audit.rules.registry import require_known

    path = next((path for folder in (start, *start.parents) if (path := folder / "pyproject.toml").is_file()), None)
    if path is None:
        return []
    try:
        settings = tomllib.loads(path.read_text(encoding="utf-8-sig")).get("tool", {}).get("padwise", {})
    except (OSError, ValueError, AttributeError) as error:
        raise PadwiseError(f"{path}: cannot be read ({error}). Mend it, or run from another folder.") from error
    names = settings.get("ignore", []) if isinstance(settings, dict) and settings.keys() <= {"ignore"} else None
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise PadwiseError(f'{path}: [tool.padwise] takes one setting, a list such as ignore = ["pad-is-eos"].')
    try:
        require_known(names)
    except PadwiseError as error:
        raise PadwiseError(f"{path}: {error}") from error
    return names
