"""Find a data set of the hub by its id: there, or in this machine's cache where the hub cannot be reached."""

import re
import warnings
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from padwise.errors import DataError, PadwiseWarning, first_line
from padwise.locations.choice import format_by_name
from padwise.locations.remote import HUB
from padwise.wording import listed

_SHARD = re.compile(r"(.*?)[-._]?(\d\d+)[-_]of[-_](\d+)")  # and not `best_1_of_16`


def hub_data_set(name: str) -> str:
    """Return the data set's URI at its present commit, or its cached folder. The name is known to be no file."""
    owner, _, rest = name.partition("/")
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) or format_by_name(rest) or Path(owner).exists():
        raise DataError(f"{name}: no such file or folder. Check the path, or give a hub data set as owner/name.")
    from huggingface_hub import dataset_info
    from huggingface_hub.errors import HfHubHTTPError

    try:
        return f"{HUB}datasets/{name}@{dataset_info(name).sha}"
    except Exception as error:  # the hub client raises its own, httpx's and the OS's errors
        if not isinstance(error, HfHubHTTPError) and (folder := _cached(name)):
            return str(folder)
        cause = f"no such file or folder, and the hub gave no such data set ({first_line(error)})"
        raise DataError(f"{name}: {cause}. Check the spelling; for a private one, run `hf auth login`.") from error


def _cached(name: str) -> Path | None:
    """Return the cached copy of the main branch, or else the latest."""
    from huggingface_hub import constants

    repository = Path(constants.HF_HUB_CACHE, f"datasets--{name.replace('/', '--')}")
    copies = sorted(repository.glob("snapshots/*"), key=lambda each: each.stat().st_mtime)
    main = {each.read_text("utf-8").strip() for each in repository.glob("refs/main")}
    return next((each for each in copies if each.name in main), copies[-1] if copies else None)


def is_cached_copy(name: str, found: str) -> bool:
    return found != name and Path(found).parent.parent.name == f"datasets--{name.replace('/', '--')}"


def require_whole_copy(name: str, folder: str, chosen: Sequence[str], split: str, wanted: str) -> None:
    """Raise `DataError` where the files that were chosen from a cache show that the hub has others."""
    problem = f"{name}: the hub cannot be reached, and the cache has"
    if split != wanted:
        raise DataError(f"{problem} no split {wanted!r}. Go online, or give --split.")
    shards = {(found[1], int(found[3]), int(found[2])) for found in map(_SHARD.match, chosen) if found}
    for (start, expected), number in Counter(each[:2] for each in shards).items():
        if number < expected:
            raise DataError(
                f"{problem} {number} of the {expected} files of {start}. Go online, or name those in {folder}."
            )
    message = f"{name}: the hub cannot be reached, so only the files in the cache are read: {listed(chosen)}."
    warnings.warn(message, PadwiseWarning, stacklevel=1)
