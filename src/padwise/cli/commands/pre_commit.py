"""`padwise pre-commit`."""

import re
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Exit

from padwise.cli import options
from padwise.cli.config import FILE_NAME
from padwise.errors import PadwiseError
from padwise.wording import count


def pre_commit(
    context: Context,
    words: Annotated[
        list[str] | None, Argument(metavar="[FILE]...", help="Changed files, after any options of check.")
    ] = None,
) -> None:
    """Check the models that changed files belong to.

    With no file, or with a pyproject.toml, it checks every model that git tracks. It is what the pre-commit hook runs.
    """
    root: Any = context.find_root()
    check, words = root.command.commands["check"], words or []
    given = check.given(context, words)
    files = [*([given["model"]] if "model" in given else []), *given.get("data", ())]
    flags = words[: len(words) - len(files)]
    if words[len(flags) :] != files:
        raise PadwiseError("An option stands after a file. Put the options first.")
    models = _models(files, check.configured_model(context, given))
    if not models and not files:
        raise PadwiseError("git tracks no model here. Name one, as the hook's argument or as `model` in the config.")
    if not models:
        options.say(f"no model among {count(len(files), 'file')}")
    raise Exit(max((_status(check, root, [*flags, model]) for model in models), default=0))


def _models(files: list[str], configured: str | None) -> list[str]:
    """List the models that these files belong to. A file of no model may be the data of the configured one."""
    is_everything = not files or any(Path(file).name == FILE_NAME for file in files)
    owners = [_model_of(Path(file)) if Path(file).is_file() else file for file in files]
    tracked = list(map(_model_of, _tracked_files())) if is_everything else []
    models = filter(None, [*owners, *tracked, configured if is_everything or None in owners else None])
    return list({Path(model).resolve(): model for model in models}.values())


def _tracked_files() -> Iterator[Path]:
    patterns = ["*config.json", "*tokenizer.json", "*.gguf"]
    try:
        listing = subprocess.run(["git", "ls-files", "-z", "--", *patterns], capture_output=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError) as error:
        raise PadwiseError("git cannot list this folder's files. Run in a repository, or name the files.") from error
    return filter(Path.is_file, map(Path, listing.decode(errors="surrogateescape").split("\0")))


def _model_of(file: Path) -> str | None:
    first_part = file.with_name(re.sub(r"-\d{5}(?=-of-\d{5}\.gguf$)", "-00001", file.name))
    model = first_part if file.suffix == ".gguf" else next(filter(_holds_a_model, file.parents), None)
    if model is None:
        return None
    return f"./{model}" if str(model).startswith("-") else str(model)


def _holds_a_model(folder: Path) -> bool:
    """Tell whether a folder holds a model. A config.json is not enough, since many other programs have one."""
    from padwise.checkpoint.files import ADAPTER_CONFIG, CONFIG, TOKENIZER_CONFIG, TOKENIZER_JSON

    if any((folder / name).is_file() for name in (TOKENIZER_CONFIG, TOKENIZER_JSON, ADAPTER_CONFIG)):
        return True
    return (folder / CONFIG).is_file() and b'"model_type"' in (folder / CONFIG).read_bytes()


def _status(check: Any, root: Context, arguments: list[str]) -> int:
    """Check one model, and return the exit status. An unreadable model must not stop the others' checks."""
    try:
        with check.make_context("check", arguments, parent=root) as context:
            check.invoke(context)
    except Exit as ending:
        return ending.exit_code
    except PadwiseError as error:
        options.say(f"error: {error}")
        return 2
    return 0
