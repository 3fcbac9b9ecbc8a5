"""Who is calling, as the stack shows it, and what the script's own code says that it will do."""

from __future__ import annotations

import inspect
import linecache
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import Any

_PLUMBING = (str(Path(os.__file__).parent), str(Path(__file__).parent), "<frozen")
_MODEL_LIBRARIES = ("torch", "transformers", "sentence_transformers", "peft", "datasets")
# These run a model on batches of their own making, as `unpad`'s self-test and continuous batching do.
_OWN_BATCHES = ("padwise.", "transformers.generation.")
# Another program may train too.
_SIGNS = {
    "training": re.compile(r"\b(backward|fit|train(?!_test_split))\w*\(|Trainer\b|\bsubprocess\b|\bos\.system\b"),
    "generation": re.compile(r"\.generate\("),
}


def _frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame:
        yield frame
        frame = frame.f_back


def _is_plumbing(file: str) -> bool:
    return file.startswith(_PLUMBING) and "-packages/" not in file.removeprefix(_PLUMBING[1])


def trainer_on_stack() -> Any:
    """Return the Trainer that is calling, or None."""
    module = sys.modules.get("transformers.trainer")
    return next((owner for owner, _ in methods_on_stack(module.Trainer)), None) if module else None


def methods_on_stack(kind: type) -> Iterator[tuple[Any, str]]:
    """Yield each running method of an object of this kind, as the object and the method's name, innermost first."""
    for frame in _frames():
        if "self" in frame.f_code.co_varnames[:1] and isinstance(owner := frame.f_locals.get("self"), kind):
            yield owner, frame.f_code.co_name


def is_engine_calling() -> bool:
    """Say whether a library is running the model on batches that are not the script's."""
    names = (str(frame.f_globals.get("__name__")) for frame in _frames())
    return any(name.startswith(_OWN_BATCHES) for name in names if ".recorder." not in name)


def is_script_calling(*deputies: str) -> bool:
    """Say whether the script itself is calling, and not a library that it uses. The `deputies` count as the script."""
    files = (frame.f_code.co_filename for frame in _frames())
    caller = next((file for file in files if not _is_plumbing(file)), "")
    return "-packages/" not in caller or any(each in caller for each in deputies)


def intentions() -> set[str]:
    """Give each of "training" and "generation" that the script's source speaks of. Unread source may do either."""
    files = {
        frame.f_code.co_filename
        for frame in _frames()
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in _MODEL_LIBRARIES
    }
    main = vars(sys.modules["__main__"]).get("__file__") or "<string>"
    loaded = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
    near = (str(Path.cwd()), str(Path(main).resolve().parent))
    files |= {file for file in loaded if isinstance(file, str) and file.startswith(near) and "-packages/" not in file}
    if not linecache.getlines(main):
        return set(_SIGNS)
    source = "".join(line for file in {main, *files} if not _is_plumbing(file) for line in linecache.getlines(file))
    return {name for name, sign in _SIGNS.items() if sign.search(source)}
