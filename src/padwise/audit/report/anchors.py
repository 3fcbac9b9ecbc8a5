"""The file and line of the repository at which a finding is shown."""

import os
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from padwise.audit.finding import Finding, Location
from padwise.audit.model_paths import ModelPaths
from padwise.checkpoint.json_text import line_of
from padwise.locations.remote import is_uri, local_path

_SECRETS_OF_A_URI = re.compile(r"(?<=://)[^/]*@|\?.*")


@dataclass(frozen=True)
class Anchor:
    path: str  # from the repository's root; for a file that is elsewhere, its own name
    line: int
    is_in_repository: bool
    location: Location


def anchors_of(finding: Finding, paths: ModelPaths, most: int) -> list[Anchor]:
    """Return one or more anchors, all on different lines. Each file's first comes before any file's second."""
    seen, ranked = Counter[str | None](), []
    for location in finding.locations or (Location(),):
        ranked.append((seen[location.file], location))
        seen[location.file] += 1
    root, anchors = _repository(), dict[tuple[str, int], Anchor]()
    for _, location in sorted(ranked, key=lambda each: each[0])[:most]:
        anchor = _anchor(location, paths, root)
        anchors.setdefault((anchor.path, anchor.line), anchor)
    return list(anchors.values())


def described(finding: Finding, anchor: Anchor) -> str:
    """Describe the finding in one paragraph, with what the anchor's file and line do not tell."""
    place = anchor.location
    parts = [] if anchor.is_in_repository else [anchor.path]
    parts += [place.file] if place.file and place.row is None and not anchor.path.endswith(place.file) else []
    parts += [f"row {place.row}"] if place.file and place.row else []
    parts += [place.key] if place.key and not place.excerpt and anchor.line == 1 else []
    where = ": ".join(filter(None, [", ".join(parts), place.excerpt]))
    return " ".join([finding.message, finding.remedy, *([f"At {where}"] if where else [])])


def _anchor(location: Location, paths: ModelPaths, root: Path) -> Anchor:
    is_row = location.row is not None and location.file is not None
    name = str(location.file) if is_row else paths[location.file]
    path = local_path(name)
    if path is None or not os.path.isfile(path):  # noqa: PTH113 - Path's raises on a name that is too long
        return Anchor(_SECRETS_OF_A_URI.sub("", name) if is_uri(name) else name, location.line or 1, False, location)
    line = location.line or 1
    if not is_row and location.key and location.file in paths.by_name and path.suffix == ".json":
        line = line_of(path.read_text("utf-8", "replace"), location.key.split("."))
    # A file may be a link into a cache, and the repository may itself be reached through a link.
    for spelling in (path.parent.resolve() / path.name, Path(os.path.normpath(path.absolute()))):
        if spelling.is_relative_to(root):
            return Anchor(spelling.relative_to(root).as_posix(), line, True, location)
    return Anchor(name, line, False, location)


def _repository() -> Path:
    here = Path.cwd()
    return next((folder for folder in (here, *here.parents) if (folder / ".git").exists()), here)
