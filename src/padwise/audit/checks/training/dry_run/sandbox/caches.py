"""Which new files are downloads that outlive a dry run, and where new files stand until it ends."""

import os
import re
import shutil
import stat
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from huggingface_hub import constants as hub

from padwise.audit.checks.training.dry_run.sandbox.overlay import Overlay, mode_of

_SHARED_MEMORY = "/dev/shm/"
# How the hub lays out its cache, under any `cache_dir`. A repository's name alone may be that of an output folder.
_IN_HUB_CACHE = re.compile(
    r"/(models|datasets)--[^/]+/(blobs|snapshots|refs|trees|\.no_exist)/|/\.locks/(models|datasets)--"
)
# What `datasets` and ModelScope write. Their caches may be set to a folder that also takes the script's own output.
_IN_DATASETS_CACHE = re.compile(r"downloads/|.*(\.arrow|\.lock|/dataset_info\.json|/LICENSE)/$|.*\.incomplete/")
_IN_MODELSCOPE_CACHE = re.compile(r"(hub/)?(models|datasets|\.lock)/")


class Caches:
    def __init__(self, scratch: Path, cleanup: ExitStack) -> None:
        self._cleanup, self._usual = cleanup, str(scratch)
        self._by_device = {scratch.stat().st_dev: self._usual}
        home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
        datasets = Path(os.environ.get("HF_DATASETS_CACHE") or Path(hub.HF_HOME, "datasets"))
        self._datasets = f"{datasets.expanduser().resolve()}/"
        layouts: dict[str | Path, re.Pattern[str]] = {
            hub.HF_HUB_CACHE: re.compile(r"(models|datasets)--|\.locks/|blobs/"),
            datasets: _IN_DATASETS_CACHE,
            Path(os.environ.get("TORCH_HOME") or home / "torch", "hub"): re.compile(""),
            os.environ.get("MODELSCOPE_CACHE") or home / "modelscope": _IN_MODELSCOPE_CACHE,
        }
        resolved = ((Path(folder).expanduser().resolve(), layout) for folder, layout in layouts.items())
        self._layouts = [(f"{folder}/", layout) for folder, layout in resolved if not Path.cwd().is_relative_to(folder)]
        self._folders = tuple(folder for folder, _ in self._layouts)

    def holds(self, path: str) -> bool:
        """Say whether a library keeps such a file in its cache."""
        path += "/"
        return bool(_IN_HUB_CACHE.search(path)) or any(
            path.startswith(folder) and layout.match(path[len(folder) :]) for folder, layout in self._layouts
        )

    def is_routine(self, path: str) -> bool:
        """Say whether a change to this path is the libraries' own business, which a report need not list."""
        is_bookkeeping = "/__pycache__" in path or path.endswith("/CACHEDIR.TAG")
        return self.holds(path) or path.startswith(_SHARED_MEMORY) or is_bookkeeping

    def scratch_for(self, path: str) -> str:
        """Choose a scratch folder. Large downloads, and shared memory that a GPU maps, stay on their file system."""
        if not (self.holds(path) or f"{path}/".startswith((*self._folders, _SHARED_MEMORY))):
            return self._usual
        nearest = next(folder for folder in Path(path).parents if folder.is_dir())
        if (device := nearest.stat().st_dev) not in self._by_device:
            self._by_device[device] = self._cleanup.enter_context(TemporaryDirectory(prefix=".padwise-", dir=nearest))
        return self._by_device[device]

    def keep_downloads(self, overlay: Overlay, before: float, *, had_real_answers: bool) -> None:
        """Move to their places the new files in caches that were written before that time. None replaces a file.

        `datasets` also caches what the script computed, and the real run would load that in place of computing it. So
        those files are discarded if they may rest on a made-up answer, or on other files that are discarded.
        """
        keeps_rows = had_real_answers and not self._discards_files(overlay)
        for path, real in list(overlay.differences()):
            for each, source in list(_files_in(overlay, path, real)) if real and not os.path.lexists(path) else ():
                status = os.lstat(source)
                # A hub's snapshot holds only links. A file there is one that the script saved.
                is_download = stat.S_ISLNK(status.st_mode) or (
                    stat.S_ISREG(status.st_mode) and "/snapshots/" not in each
                )
                is_sound = status.st_mtime < before and (keeps_rows or not each.startswith(self._datasets))
                if self.holds(each) and is_download and source in overlay.made and is_sound:
                    Path(each).parent.mkdir(parents=True, exist_ok=True)
                    shutil.move(source, each)

    def _discards_files(self, overlay: Overlay) -> bool:
        """Say whether the run made files that are discarded. Sockets that a data loader left do not count."""
        return any(
            not (self.is_routine(each) or stat.S_ISSOCK(mode_of(source)))
            for path, real in overlay.differences()
            if real
            for each, source in _files_in(overlay, path, real)
        )

    def keeps_all_of(self, overlay: Overlay, path: str, real: str) -> bool:
        """Say whether a new folder, such as a first ~/.cache, was made only to hold caches."""
        files = [each for each, _ in _files_in(overlay, path, real)]
        return bool(files) and all(map(self.is_routine, files))


def _files_in(overlay: Overlay, path: str, real: str) -> Iterator[tuple[str, str]]:
    if stat.S_ISDIR(mode_of(real)):
        for name, inner in overlay.listing(real).items():
            yield from _files_in(overlay, f"{path}/{name}", inner)
    else:
        yield path, real
