"""A command whose options may also stand in a config. All that it knows of an option is what the option declares."""

import glob
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, TypeAlias
from urllib.parse import urlsplit

from typer import BadParameter, Option, Typer
from typer.core import TyperCommand
from typer.main import get_command

from padwise.cli.config import PER_FILE_IGNORES, Config, found_configs, named_config
from padwise.cli.libraries import allow_torch_for
from padwise.cli.options import say
from padwise.errors import PadwiseError
from padwise.locations.remote import is_uri
from padwise.wording import did_you_mean

# typer took these classes from click, and now has private ones.
Parameter: TypeAlias = Any
Context: TypeAlias = Any

# An option's metavar says what its value is.
_PATHS = {"FILE", "DIR"}
_PATHS_OR_HUB_IDS = {"MODEL", "BASE", "DATA"}
_QUOTED_IN_OUTPUTS = {"FILE", "DATA"}
_OF_THE_NETWORK = {"URL", "ADDRESS", "KEY"}

_POWERS = {
    "trust-remote-code": "runs a model's code",
    "output": "writes a file",
    "overwrite": "replaces files",
    "restart": "discards finished work",
    "unsafe": "can change a model's results",
    "allow-control": "lets text write control tokens",
    "port": "opens a port",
}
_ONLY_REPORT = ("check", "dry-run")


def _choose_config(
    config: Annotated[
        str | None, Option(metavar="FILE", help="Take options from this file's [tool.padwise], and from no other.")
    ] = None,
    no_config: Annotated[bool, Option("--no-config", help="Take no options from a pyproject.toml.")] = False,
) -> None:
    """Declare the options that every configured command has."""


def _config_options() -> list[Parameter]:
    app = Typer(add_completion=False)
    app.command()(_choose_config)
    options = get_command(app).params
    for option in options:
        option.expose_value = False
    return options


class ConfiguredCommand(TyperCommand):
    """Writes each setting as the flag that it stands for, unless that flag was given."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # A command's only arguments that belong to a project are the model and the data that it checks.
        settable = [each for each in self.params if _is_option(each) or self.name == "check"]
        self.by_key: dict[str, Parameter] = {_key(each): each for each in settable}
        for key, each in self.by_key.items():
            if _is_switch(each) and not each.secondary_opts:
                each.secondary_opts = [f"--{key.removeprefix('no-')}" if key.startswith("no-") else f"--no-{key}"]
                each.show_default = False
        self.params += _config_options()

    def given(self, ctx: Context, args: list[str]) -> dict[str, Any]:
        """Return what the command line alone says, by each parameter's name."""
        values = self.make_parser(ctx).parse_args(list(args))[0]
        return {
            name: value
            for name, value in values.items()
            if isinstance(value, str | bool | list | tuple) and value != ()
        }

    def _settings(self, ctx: Context, given: Mapping[str, Any]) -> Iterator[tuple[Config, dict[str, Any]]]:
        """Yield each config with its settings for this command. A later one wins."""
        if "config" in given and "no_config" in given:
            raise PadwiseError("--config and --no-config contradict each other. Give one of them.")
        if "no_config" in given or "help" in given:
            return
        commands = ctx.find_root().command.commands
        keys = {name: each.keys for name, each in commands.items() if isinstance(each, ConfiguredCommand)}
        for config in [named_config(given["config"])] if "config" in given else found_configs(given.get("model")):
            yield config, config.settings(str(self.name), keys)

    def configured_model(self, ctx: Context, given: Mapping[str, Any]) -> str | None:
        """Return the model that the named config gives, or else the current folder's config."""
        for config, settings in self._settings(ctx, {**given, "model": None}):
            if "model" in settings:
                return self._words(ctx, config, "model", settings["model"])[0]
        return None

    @property
    def keys(self) -> list[str]:
        return [*self.by_key, *([PER_FILE_IGNORES] if "ignore" in self.by_key else [])]

    def parse_args(self, ctx: Context, args: list[str]) -> list[str]:
        given = self.given(ctx, args)
        model = given["model"] if "model" in given else self.configured_model(ctx, given)
        if not args and model is None:
            return super().parse_args(ctx, args)
        configs = list(self._settings(ctx, given | {"model": model}))
        chosen = {
            key: (config, value)
            for config, settings in configs
            for key, value in settings.items()
            if key not in ("ignore", PER_FILE_IGNORES) and not _is_given(self.by_key[key], given, ctx)
        }
        words = {key: self._words(ctx, config, key, value) for key, (config, value) in chosen.items()}
        flags = [word for key in words if _is_option(self.by_key[key]) for word in words[key]]
        arguments = [word for key in self.by_key if not _is_option(self.by_key[key]) for word in words.get(key, ())]
        allow_torch_for(flags)  # before the rules are imported, and transformers with them
        ignored = [entry for config, settings in configs for entry in _ignored(config, settings)]
        rest = super().parse_args(ctx, [*flags, *args, *arguments])

        if "ignore" in self.by_key:
            ctx.params["ignore"] = [*ignored, *_one_rule_each(ctx.params["ignore"] or ())]
        for config, settings in configs:
            if used := [k for k in settings if k in ("ignore", PER_FILE_IGNORES) or chosen.get(k, [None])[0] is config]:
                say(f"from {config.name}: {', '.join(used)}")
        return rest

    def _values(self, ctx: Context, config: Config, key: str, value: Any) -> list[str]:
        """Check a setting that is no switch, and make its paths start from the current folder."""
        parameter = self.by_key[key]
        is_list = parameter.multiple or parameter.nargs != 1
        items = value if is_list and isinstance(value, list) else [value]
        if any(isinstance(item, bool) or not isinstance(item, str | int | float) for item in items):
            wanted = "a list of strings or numbers" if is_list else "one string or number"
            raise config.error(f"{key} takes {wanted}, not {value!r}.")
        texts, kind = list(map(str, items)), _kind(parameter)
        try:
            parameter.process_value(ctx, texts if is_list else texts[0])
        except BadParameter as error:
            choices = set(re.findall(r"'([\w-]+)'", error.message)) - set(texts)
            raise config.error(f"{key}: {error.message}{did_you_mean(texts[0], choices)}") from error
        if kind in _PATHS | _PATHS_OR_HUB_IDS:
            return [config.located(text, may_be_hub_id=kind in _PATHS_OR_HUB_IDS) for text in texts]
        return texts

    def _words(self, ctx: Context, config: Config, key: str, value: Any) -> list[str]:
        parameter = self.by_key[key]
        if _is_switch(parameter) and not isinstance(value, bool):
            raise config.error(f"{key} takes true or false, without quotes, and not {value!r}.")
        if value is False and _is_switch(parameter):
            return list(parameter.secondary_opts[:1])
        values = [] if _is_switch(parameter) else self._values(ctx, config, key, value)
        if not config.is_named and (power := self._power(config, key, values)):
            raise config.error(
                f"{key} {power}, and a config that was only found may have come with a model. "
                f"If it is yours, pass --config {config.name}; to leave it out, pass --no-config."
            )
        if _is_switch(parameter):
            return [f"--{key}"]
        return [f"--{key}={each}" for each in values] if _is_option(parameter) else values

    def _power(self, config: Config, key: str, values: list[str]) -> str | None:
        """Say what a setting does, if a stranger must not choose it."""
        kind, folder = _kind(self.by_key[key]), config.path.parent.resolve()
        if self.name in _ONLY_REPORT and not config.is_in_a_model and _is_harmless(key, values, folder):
            return None
        if key in _POWERS and (self.name, key) != ("check", "allow-control"):  # which only silences a finding
            return _POWERS[key]
        if kind in _OF_THE_NETWORK or any(map(is_uri, values)):
            return "chooses what is contacted"
        if kind in _QUOTED_IN_OUTPUTS:
            files = [file for each in values for file in (each, *glob.glob(each, recursive=True))]  # noqa: PTH207
            if any(Path(file).exists() and not Path(file).resolve().is_relative_to(folder) for file in files):
                return "reads a file outside the config's folder"
        return None


def _is_harmless(key: str, values: list[str], folder: Path) -> bool:
    """Tell whether a setting is safe for a command that writes only a report, never over a model or its data."""
    if key == "output":
        return all(not is_uri(each) and Path(each).resolve().is_relative_to(folder) for each in values)
    if key == "server":
        return all(urlsplit(each).hostname in ("localhost", "127.0.0.1", "::1") for each in values)
    return key == "overwrite" or (key, values) == ("ray", ["local"])


def _ignored(config: Config, settings: Mapping[str, Any]) -> list[str]:
    rules, per_file = settings.get("ignore", []), settings.get(PER_FILE_IGNORES, {})
    if not _is_names(rules):
        raise config.error('ignore takes a list of rules, as in ignore = ["pad-is-eos"].')
    if not isinstance(per_file, dict) or not all(map(_is_names, per_file.values())):
        raise config.error(f'{PER_FILE_IGNORES} takes a table, with lines such as "old.jsonl" = ["over-length"].')
    if entries := list(config.ignored(rules, per_file)):
        from padwise.audit.rules.registry import known_rules

        try:
            known_rules(entries)
        except PadwiseError as error:
            raise config.error(str(error)) from error
    return entries


def _one_rule_each(entries: list[str] | tuple[str, ...]) -> Iterator[str]:
    for rules, colon, files in (entry.partition(":") for entry in entries):
        yield from (rule.strip() + colon + files for rule in rules.split(","))


def _is_names(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(name, str) for name in value)


def _is_given(parameter: Parameter, given: Mapping[str, Any], ctx: Context) -> bool:
    return parameter.name in given or parameter.resolve_envvar_value(ctx) is not None


def _is_option(parameter: Parameter) -> bool:
    return bool(parameter.param_type_name == "option")


def _is_switch(parameter: Parameter) -> bool:
    return _is_option(parameter) and parameter.is_flag


def _key(parameter: Parameter) -> str:
    return str(max(parameter.opts, key=len).removeprefix("--"))


def _kind(parameter: Parameter) -> str:
    return str(parameter.metavar or "").strip("[].")
