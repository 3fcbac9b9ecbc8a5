"""Find a data set of the hub by its id: there, or in this machine's cache where the hub cannot be reached."""

import re
from collections import Counter
from pathlib import Path

from padwise.errors import DataError, first_line
from padwise.locations.choice import format_by_name
from padwise.locations.remote import HUB

_SHARD = re.compile(r"(.*)-\d{5}-of-(\d{5})(.*)")


def hub_data_set(name: str) -> str:
    """Return the data set's URI at its present commit, or its cached folder. The name is known to be no file."""
    owner, _, rest = name.partition("/")
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) or format_by_name(rest) or Path(owner).exists():
        raise DataError(f"{name}: no such file or folder. Check the path, or give a hub data set as owner/name.")
    from huggingface_hub import dataset_info
    from huggingface_hub.errors import RepositoryNotFoundError

    try:
        return f"{HUB}datasets/{name}@{dataset_info(name).sha}"
    except Exception as error:  # the hub client raises its own, httpx's and the OS's errors
        if not isinstance(error, RepositoryNotFoundError) and (folder := _cached(name)):
            return str(folder)
        cause = f"no such file or folder, and the hub gave no such data set ({first_line(error)})"
        raise DataError(f"{name}: {cause}. Check the spelling; for a private one, run `hf auth login`.") from error


def _cached(name: str) -> Path | None:
    """Return the cached copy of the main branch, or else the latest. Raise `DataError` if it lacks some shards."""
    from huggingface_hub import constants

    repository = Path(constants.HF_HUB_CACHE, f"datasets--{name.replace('/', '--')}")
    copies = sorted(repository.glob("snapshots/*"), key=lambda each: each.stat().st_mtime)
    main = {each.read_text("utf-8").strip() for each in repository.glob("refs/main")}
    if (folder := next((each for each in copies if each.name in main), copies[-1] if copies else None)) is None:
        return None
    names = {each.relative_to(folder).as_posix() for each in folder.rglob("*") if each.is_file()}
    shards = [(found[1], int(found[2])) for found in map(_SHARD.fullmatch, names) if found]
    for (start, expected), number in Counter(shards).items():
        if number < expected:
            raise DataError(
                f"{name}: the hub cannot be reached, and the cache has {number} of the {expected} files of {start}. "
                f"Go online, or name the files in {folder}."
            )
    return folder
