"""Which new files are downloads that outlive a dry run, and where new files stand until it ends."""

import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from huggingface_hub import constants as hub

from padwise.audit.dry_run.sandbox.overlay import Overlay, mode_of

_SHARED_MEMORY = "/dev/shm/"
_HUB_REPOSITORIES = ("models--", "datasets--")  # how the hub's cache names its folders, under any `cache_dir`


class Caches:
    def __init__(self, scratch: Path, cleanup: ExitStack) -> None:
        self._cleanup, self._usual = cleanup, str(scratch)
        self._by_device = {scratch.stat().st_dev: self._usual}
        home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
        folders = (
            hub.HF_HUB_CACHE,
            os.environ.get("HF_DATASETS_CACHE") or Path(hub.HF_HOME, "datasets"),
            Path(os.environ.get("TORCH_HOME") or home / "torch", "hub"),
            os.environ.get("MODELSCOPE_CACHE") or home / "modelscope",
        )
        resolved = (Path(folder).expanduser().resolve() for folder in folders)
        self._folders = tuple(f"{folder}/" for folder in resolved if not Path.cwd().is_relative_to(folder))

    def holds(self, path: str) -> bool:
        return f"{path}/".startswith(self._folders) or any(
            name.startswith(_HUB_REPOSITORIES) for name in path.split("/")
        )

    def is_routine(self, path: str) -> bool:
        """Say whether a change to this path is the libraries' own business, which a report need not list."""
        return self.holds(path) or path.startswith(_SHARED_MEMORY) or "/__pycache__" in path

    def scratch_for(self, path: str) -> str:
        """Downloads are large, and a GPU maps shared memory, so both stay on their own file system."""
        if not (self.holds(path) or path.startswith(_SHARED_MEMORY)):
            return self._usual
        nearest = next(folder for folder in Path(path).parents if folder.is_dir())
        if (device := nearest.stat().st_dev) not in self._by_device:
            self._by_device[device] = self._cleanup.enter_context(TemporaryDirectory(prefix=".padwise-", dir=nearest))
        return self._by_device[device]

    def keep_downloads(self, overlay: Overlay, before: float) -> None:
        """Move to their places the new files in caches that were written before that time. None replaces a file."""
        for path, real in list(overlay.differences()):
            for each, source in list(_files_in(overlay, path, real)) if real and not os.path.lexists(path) else ():
                status = os.lstat(source)
                # A hub's snapshot holds only links. A file there is one that the script saved.
                is_download = stat.S_ISLNK(status.st_mode) or (
                    stat.S_ISREG(status.st_mode) and "/snapshots/" not in each
                )
                if self.holds(each) and is_download and source in overlay.made and status.st_mtime < before:
                    Path(each).parent.mkdir(parents=True, exist_ok=True)
                    shutil.move(source, each)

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
