"""Choose a data set's files by subset and split, as `datasets` does, and say what was left."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import PurePosixPath

from padwise.errors import DataError, first_line
from padwise.locations.choice import FileChoice, format_by_name, without_format
from padwise.wording import count, listed

Splits = Mapping[str, Sequence[str]]

_NOT_DATA = re.compile(r"(readme|licen[cs]e)(\.\w+)?|(config|dataset_(infos?|dict)|state)\.json", re.IGNORECASE)
_KEYWORDS = {
    "train": "train|training",
    "validation": "validation|valid|dev|val",
    "test": "test|testing|eval|evaluation",
}
_EDGE = "[-._ 0-9/]"
_SPLIT_WORD = re.compile(f"(?<={_EDGE})({'|'.join(_KEYWORDS.values())})(?={_EDGE})")
_SHARD = re.compile(r"data/([\w.]+)-\d{5}-of-\d{5}.*")


def is_data(name: str) -> bool:
    """False for what `datasets` and publishers keep beside the data."""
    return not _NOT_DATA.fullmatch(PurePosixPath(name).name)


def choose_files(
    folder: str, names: Sequence[str], read: Callable[[str], str], options: FileChoice
) -> tuple[list[str], str]:
    """Those of a folder's files that are to be read, and a sentence about them. `read` gives one's text."""
    names = [name for name in names if not re.search(r"(^|/)(\.|__)", name)]
    try:
        data = _readable(_without_caches(names, read), options)
        subset, splits = _declared(data, read("README.md") if "README.md" in names else "", options.subset)
        if not splits and "dataset_dict.json" in names:
            splits = {name: _matching(data, f"{name}/*") for name in json.loads(read("dataset_dict.json"))["splits"]}
    except DataError as error:
        raise DataError(f"{folder}: {error}.") from error
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        cause = f"its README.md, state.json or dataset_dict.json is not as `datasets` writes it ({first_line(error)})"
        raise DataError(f"{folder}: {cause}. Mend that, or name the files.") from error
    within = _matching(data, f"{subset}/**") if subset else data
    is_guessed, splits = not splits, splits or splits_by_name(within)
    split, files = choose_split(folder, splits, options.split)
    if is_guessed and not options.split and (doubtful := _doubtful(within, files)):
        raise DataError(
            f"{folder}: by the words in its files' names, {listed(files, most=3)} would be read, and "
            f"{listed(doubtful, most=3)} left out. If those words name splits, pass --split {split}. "
            f"To read every file, name them, as in '{folder.rstrip('/')}/**/*{PurePosixPath(files[0]).suffix}'."
        )
    require_no_copies(folder, files)
    if not files:
        what = f"no subset {subset!r} with" if subset else "no"
        remedy = "Name the files, or give --data-format"
        raise DataError(f"{folder}: has {what} JSONL, JSON, CSV, TSV, Parquet, Arrow or text files. {remedy}.")

    note = f"{folder}: read {count(len(files), 'file')}"
    note += f" of the split {split!r}" if len(splits) > 1 or split != "train" else ""
    note += f" in the subset {subset!r}." if subset else "."
    if others := [name for name in splits if name != split]:
        note += f" Skipped {listed(map(repr, others))}; --split chooses."
    if skipped := sorted(set(names).difference(*splits.values()), key=lambda name: (not is_data(name), name)):
        note += f" Skipped {listed(skipped, most=12)}; to read a file, name it."
    return files, note


def require_no_copies(place: str, files: Sequence[str]) -> None:
    """Raises `DataError` if two files differ only in their format or compression, and so hold the same rows."""
    first_by_name: dict[str, str] = {}
    for file in files:
        bare = re.sub(r"-\d{5}-of-\d{5}", "", without_format(file))
        first = first_by_name.setdefault(bare, file)
        if PurePosixPath(first).suffixes != PurePosixPath(file).suffixes:
            raise DataError(
                f"{place}: {first} and {file} seem to be one file in two formats, whose rows would be read twice. "
                "Name the files to read."
            )


def _doubtful(files: Sequence[str], chosen: Sequence[str]) -> list[str]:
    """The files that are left out, though their names do not clearly put them in another split.

    `test.csv` is clear, and so is `faq_test.csv` beside `faq_train.csv`. `blood_test_faq.csv` is not.
    """
    if any(map(_SHARD.fullmatch, chosen)):
        return []
    topics = {"", *(topic for file in chosen for topic in _topics(file))}
    # Beside tables of another kind, a .json file is such as a map of labels.
    beside = () if any(file.endswith(".json") for file in chosen) else (".json",)
    left = (file for file in sorted(set(files).difference(chosen)) if not file.endswith(beside))
    return [file for file in left if topics.isdisjoint(_topics(file))]


def _topics(file: str) -> list[str]:
    """For each part of a path that has a split's word, the other words in that part."""
    parts = (f"/{part}/" for part in without_format(file).split("/"))
    return [re.sub(_EDGE, "", _SPLIT_WORD.sub("", p).replace("-of-", "")) for p in parts if _SPLIT_WORD.search(p)]


def choose_split(place: str, splits: Splits, wanted: str | None) -> tuple[str, list[str]]:
    split = wanted or ("train" if len(splits) > 1 else next(iter(splits)))
    if split not in splits:
        raise DataError(f"{place}: has no split {split!r}. Give --split one of its own: {', '.join(splits)}.")
    return split, list(splits[split])


def splits_by_name(files: Sequence[str]) -> Splits:
    """By the hub's names for shards; else by a word in a folder's name; else in a file's. The rest are for training."""
    splits: dict[str, list[str]] = {}
    for file in files:
        if shard := _SHARD.fullmatch(file):
            splits.setdefault(shard[1], []).append(file)
    for part in ("parent", "name") if not splits else ():
        rest = sorted(set(files).difference(*splits.values()))
        for split, words in _KEYWORDS.items():
            pattern = re.compile(f"{_EDGE}({words}){_EDGE}")
            if found := [file for file in rest if pattern.search(f"/{getattr(PurePosixPath(file), part)}/")]:
                splits.setdefault(split, found)
    rest = sorted(set(files).difference(*splits.values()))
    rest = [file for file in rest if not _SPLIT_WORD.search(f"/{file}")]
    return {"train": rest, **splits} if rest or not splits else splits


def _without_caches(names: Sequence[str], read: Callable[[str], str]) -> list[str]:
    """`map` leaves its results beside a saved data set, whose own files are those that its state.json lists."""
    data = list(filter(is_data, names))
    for folder in (name.removesuffix("state.json") for name in names if PurePosixPath(name).name == "state.json"):
        if f"{folder}dataset_info.json" in names:
            own = {folder + file["filename"] for file in json.loads(read(f"{folder}state.json"))["_data_files"]}
            data = [name for name in data if name in own or not name.startswith(folder)]
    return data


def _readable(names: Sequence[str], options: FileChoice) -> list[str]:
    if options.data_format:
        return [name for name in names if format_by_name(name) in (options.data_format, None)] or list(names)
    known = [name for name in names if format_by_name(name)]
    # Beside tables, a text file is somebody's notes.
    return [name for name in known if options.documents or format_by_name(name) != "text"] or known


def _declared(files: Sequence[str], card: str, wanted: str | None) -> tuple[str | None, Splits]:
    """The subset and its splits, from the `configs` at the head of a README.md. Without those, no splits."""
    from huggingface_hub import RepoCard

    configs = RepoCard(card).data.get("configs") if card.startswith("---") else None
    if not configs:
        return wanted, {}
    by_name = {str(config.get("config_name", "default")): config for config in configs}
    defaults = (name for name, each in by_name.items() if each.get("default") or name == "default" or len(configs) == 1)
    if (subset := wanted or next(defaults, None)) not in by_name:
        cause = f"has no subset {subset!r}" if subset else "has several subsets"
        raise DataError(f"{cause}. Give --subset one of its own: {listed(by_name, most=20)}")
    folder, declared = by_name[subset].get("data_dir", "."), by_name[subset].get("data_files")
    if not declared:
        return subset, splits_by_name(_matching(files, f"{folder}/**"))
    splits: dict[str, list[str]] = {}
    for entry in declared if isinstance(declared, list) else [declared]:
        split, paths = (entry["split"], entry["path"]) if isinstance(entry, dict) else ("train", entry)
        for path in paths if isinstance(paths, list) else [paths]:
            splits.setdefault(str(split), []).extend(_matching(files, f"{folder}/{path}"))
    return subset, splits


def _matching(files: Sequence[str], pattern: str) -> list[str]:
    from fsspec.utils import glob_translate

    return list(filter(re.compile(glob_translate(str(PurePosixPath(pattern)))).match, files))
