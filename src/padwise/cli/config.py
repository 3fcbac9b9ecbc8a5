"""Find and read `[tool.padwise]` in pyproject.toml."""

import glob
import os
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from padwise.errors import PadwiseError
from padwise.locations.remote import HUB_ID, is_uri
from padwise.wording import did_you_mean

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

FILE_NAME = "pyproject.toml"
PER_FILE_IGNORES = "per-file-ignores"

_OF_A_MODEL = ("config.json", "adapter_config.json", "tokenizer_config.json", "tokenizer.json")


@dataclass(frozen=True)
class Config:
    path: Path  # absolute
    table: Mapping[str, Any]
    is_named: bool = False  # by --config. One that was only found may have come with a stranger's model

    @property
    def name(self) -> str:
        return _shown(self.path)

    @property
    def is_in_a_model(self) -> bool:
        return any(self.path.with_name(name).exists() for name in _OF_A_MODEL)

    def error(self, message: str) -> PadwiseError:
        return PadwiseError(f"{self.name}: {message}")

    def settings(self, command: str, keys: Mapping[str, Collection[str]]) -> dict[str, Any]:
        """Return the settings for this command.

        `keys` has the keys of every command, and the whole table must fit them.
        """
        table = _with_hyphens(self.table)
        own = {name: _with_hyphens(table.pop(name)) for name in keys if isinstance(table.get(name), dict)}
        self._require_known(table, {key for each in keys.values() for key in each}, "tool.padwise", keys)
        for name, settings in own.items():
            self._require_known(settings, keys[name], f"tool.padwise.{name}")
        if command != "check":
            table.pop("data", None)  # `show` has an option of that name, for one file
        return {key: value for key, value in table.items() if key in keys[command]} | own.get(command, {})

    def located(self, value: str, *, may_be_hub_id: bool) -> str:
        """Rewrite a path in this config so that it starts from the current folder."""
        first = value.partition("/")[0]
        is_on_disk = any(os.path.lexists(folder / first) for folder in (self.path.parent, Path.cwd()))
        if is_uri(value) or (may_be_hub_id and HUB_ID.fullmatch(value) and not is_on_disk):
            return value
        path = _shown(self.path.parent / Path(value).expanduser())
        return f"./{path}" if path.startswith("-") else path  # which would be read as a flag

    def ignored(self, rules: Iterable[str], per_file: Mapping[str, Iterable[str]]) -> Iterator[str]:
        """Yield the config's ignored rules, in the form that `--ignore` takes."""
        for entry in [*rules, *(f"{rule}:{files}" for files, names in per_file.items() for rule in names)]:
            rule, _, files = entry.partition(":")
            is_path = "/" in files and not is_uri(files)
            yield f"{rule}:{glob.escape(str(self.path.parent)) / Path(files).expanduser()}" if is_path else entry

    def _require_known(
        self, given: Iterable[str], known: Collection[str], table: str, more: Iterable[str] = ()
    ) -> None:
        for key in given:
            if key not in known:
                guess = did_you_mean(key, {*known, *more} - {key})
                raise self.error(f"[{table}] has no setting {key!r}.{guess} Its keys are the options in --help.")


def named_config(name: str) -> Config:
    path = Path(name).expanduser().absolute()
    if (table := _table(path)) is None:
        raise PadwiseError(f"{name}: has no [tool.padwise] table. Add one, or leave --config out.")
    return Config(path, table, is_named=True)


def found_configs(model: str | None) -> list[Config]:
    """Find the nearest config above the model, then the nearest above the current folder. The later one wins."""
    on_disk = [os.path.expanduser(model)] if model else []  # noqa: PTH111 - Path's raises on an unknown user
    starts = [*(Path(name).resolve() for name in on_disk if os.path.lexists(name)), Path.cwd()]
    return list({config.path: config for config in map(_nearest, starts) if config}.values())


def _nearest(start: Path) -> Config | None:
    for path in (folder / FILE_NAME for folder in (start, *start.parents)):
        if path.is_file() and (table := _table(path)) is not None:
            return Config(path, table)
    return None


def _table(path: Path) -> dict[str, Any] | None:
    try:
        content = path.read_bytes()
        if b"padwise" not in content:  # another tool's file need not even parse
            return None
        table = tomllib.loads(content.decode("utf-8-sig")).get("tool", {}).get("padwise")
    except (OSError, ValueError, AttributeError, RecursionError) as error:
        cause = getattr(error, "strerror", None) or error
        raise PadwiseError(f"{_shown(path)}: cannot be read ({cause}). Mend it, or pass --no-config.") from error
    if not isinstance(table, dict | None):
        raise PadwiseError(f"{_shown(path)}: tool.padwise is no table. Write its settings under [tool.padwise].")
    return table


def _with_hyphens(table: Mapping[str, Any]) -> dict[str, Any]:
    return {key.replace("_", "-"): value for key, value in table.items()}


def _shown(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
