"""Choose a data set's files by subset and split, as `datasets` does, and say what was left."""

import glob
import json
import re
from collections.abc import Callable, Mapping, Sequence
from itertools import combinations
from pathlib import PurePosixPath

from padwise.errors import DataError, first_line
from padwise.locations.choice import TOKEN_FORMATS, FileChoice, format_by_name, is_token_name, without_format
from padwise.wording import count, listed

Splits = Mapping[str, Sequence[str]]

_NOT_DATA = re.compile(r"(readme|licen[cs]e)(\.\w+)?|(config|dataset_(infos?|dict)|state)\.json", re.IGNORECASE)
# These could hold rows, so they are read where nothing leaves them out. But leaving one out needs no question.
_ABOUT_THE_DATA = re.compile(
    r"(notes|changelog|citation|requirements)\.txt|((dataset[-_])?meta(data)?|stats|manifest|schema)\.json",
    re.IGNORECASE,
)
_KEYWORDS = {
    "train": "train|training",
    "validation": "validation|valid|dev|val",
    "test": "test|testing|eval|evaluation",
}
_EDGE = "[-._ 0-9/=]"
_JOINED = "(?:set|data|dataset)?"  # as in `testset` and `trainData`
_SPLIT_WORD = re.compile(f"(?<={_EDGE})({'|'.join(_KEYWORDS.values())}){_JOINED}(?={_EDGE})", re.IGNORECASE)
_SHARD = re.compile(r"data/([\w.]+)-\d{5}-of-\d{5}.*")


def is_data(name: str) -> bool:
    """Tell a data file from what `datasets` and publishers keep beside the data."""
    return not _NOT_DATA.fullmatch(PurePosixPath(name).name)


def choose_files(
    folder: str, names: Sequence[str], read: Callable[[str], str], options: FileChoice
) -> tuple[list[str], str, str]:
    """Return the files to read from a folder, their split, and a sentence on the choice. `read` gives a file's text."""
    names = [name for name in names if not re.search(r"(^|/)(\.|__)", name)]
    try:
        known = _readable(_without_caches(names, read), options)
        data = known if options.data_format or options.documents else _without_text_beside_tables(known)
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
    if is_guessed and not options.split:
        _require_clear_choice(folder, _matching(known, f"{subset}/**") if subset else known, splits, split)
    if not files:
        what = f"no subset {subset!r} with" if subset else "no"
        remedy = "Name the files, or give --data-format"
        raise DataError(f"{folder}: has {what} JSONL, JSON, CSV, TSV, Parquet, Arrow, text or token files. {remedy}.")

    note = f"{folder}: read {count(len(files), 'file')}"
    note += f" of the split {split!r}" if len(splits) > 1 or split != "train" else ""
    note += f" in the subset {subset!r}." if subset else "."
    if others := [name for name in splits if name != split]:
        note += f" Skipped {listed(map(repr, others))}; --split chooses."
    if skipped := sorted(set(names).difference(*splits.values()), key=lambda name: (not is_data(name), name)):
        note += f" Skipped {listed(skipped, most=12)}; to read a file, name it."
    return files, split, note


def _require_clear_choice(folder: str, files: Sequence[str], splits: Splits, split: str) -> None:
    """Raise `DataError` if a file is left out of `split` for a reason that its name does not make clear.

    `test.csv` is clearly a split, and so is `faq_test.csv` beside `faq_train.csv`. `blood_test_faq.csv` is not.
    A folder with two clear splits, or with the hub's shards, is laid out on purpose, and its other files are no part.
    """
    chosen = splits[split]
    topics = {name: {topic for file in own for topic in _topics(file)} for name, own in splits.items()}
    clear = {""} | {topic for one, other in combinations(topics.values(), 2) for topic in one & other}
    if sum(bool(own & clear) for own in topics.values()) > 1 or any(map(_SHARD.fullmatch, chosen)):
        return
    read = set(chosen)
    if not topics[split] and len({PurePosixPath(file).parent for file in chosen}) > 1:
        clear = set()  # `dev/` may be one more topic beside `ops/` and `sales/`
    left_out = (file for file in files if file not in read and clear.isdisjoint(_topics(file)))
    if doubtful := [file for file in left_out if not _ABOUT_THE_DATA.fullmatch(PurePosixPath(file).name)]:
        suffixes = dict.fromkeys(PurePosixPath(file).suffix for file in [*chosen, *doubtful])
        patterns = " ".join(f"'{folder.rstrip('/')}/**/*{suffix}'" for suffix in suffixes)
        raise DataError(
            f"{folder}: by its files' names, {listed(chosen, most=3)} would be read, and {listed(doubtful, most=3)} "
            f"left out. If that is meant, pass --split {split}. To read every file, name them, as in {patterns}."
        )


def _topics(file: str) -> list[str]:
    """For each part of a path that has a split's word, return the other words in that part."""
    parts = (f"/{part}/" for part in without_format(file).split("/"))
    return [re.sub(_EDGE, "", _SPLIT_WORD.sub("", p).replace("-of-", "")) for p in parts if _SPLIT_WORD.search(p)]


def choose_split(place: str, splits: Splits, wanted: str | None) -> tuple[str, list[str]]:
    split = wanted or ("train" if len(splits) > 1 else next(iter(splits)))
    if split not in splits:
        raise DataError(f"{place}: has no split {split!r}. Give --split one of its own: {', '.join(splits)}.")
    return split, list(splits[split])


def splits_by_name(files: Sequence[str]) -> Splits:
    """Split files by the hub's shard names, else by a word in a folder's name, else in a file's. The rest train."""
    splits: dict[str, list[str]] = {}
    for file in files:
        if shard := _SHARD.fullmatch(file):
            splits.setdefault(shard[1], []).append(file)
    for part in ("parent", "name") if not splits else ():
        rest = sorted(set(files).difference(*splits.values()))
        for split, words in _KEYWORDS.items():
            pattern = re.compile(f"{_EDGE}({words}){_JOINED}{_EDGE}", re.IGNORECASE)
            if found := [file for file in rest if pattern.search(f"/{getattr(PurePosixPath(file), part)}/")]:
                splits.setdefault(split, found)
    rest = sorted(set(files).difference(*splits.values()))
    rest = [file for file in rest if not _SPLIT_WORD.search(f"/{file}")]
    return {"train": rest, **splits} if rest or not splits else splits


def _without_caches(names: Sequence[str], read: Callable[[str], str]) -> list[str]:
    """Leave out what `map` cached beside a saved data set, whose own files are those that its state.json lists."""
    data = list(filter(is_data, names))
    for folder in (name.removesuffix("state.json") for name in names if PurePosixPath(name).name == "state.json"):
        if f"{folder}dataset_info.json" in names:
            own = {folder + file["filename"] for file in json.loads(read(f"{folder}state.json"))["_data_files"]}
            data = [name for name in data if name in own or not name.startswith(folder)]
    return data


def _readable(names: Sequence[str], options: FileChoice) -> list[str]:
    # Arrays beside rows are as likely to be embeddings or weights, so there they are read only if asked for.
    has_rows = any(format_by_name(name) and not _ABOUT_THE_DATA.fullmatch(PurePosixPath(name).name) for name in names)
    wants_tokens = options.data_format in TOKEN_FORMATS or not (options.data_format or has_rows)
    if wants_tokens and (tokens := [name for name in names if is_token_name(name)]):
        return tokens
    if options.data_format:
        return [name for name in names if format_by_name(name) in (options.data_format, None)] or list(names)
    return [name for name in names if format_by_name(name)]


def _without_text_beside_tables(names: Sequence[str]) -> list[str]:
    return [name for name in names if format_by_name(name) != "text"] or list(names)


def _declared(files: Sequence[str], card: str, wanted: str | None) -> tuple[str | None, Splits]:
    """Read the subset and its splits from the `configs` at the head of a README.md, if it has any."""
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
            # A file that is named and is not there must fail when it is read, and not go unnoticed.
            named = [str(PurePosixPath(folder, path))] if format_by_name(path) and not glob.has_magic(path) else []
            splits.setdefault(str(split), []).extend(_matching(files, f"{folder}/{path}") or named)
    return subset, splits


def _matching(files: Sequence[str], pattern: str) -> list[str]:
    from fsspec.utils import glob_translate

    return list(filter(re.compile(glob_translate(str(PurePosixPath(pattern)))).match, files))
