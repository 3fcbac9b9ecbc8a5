"""Have transformers build a model's config and tokenizer, as it will for the user's own code."""

import re
import shutil
import tempfile
import warnings
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from padwise.checkpoint.files import CONFIG, TOKENIZER_CONFIG, TOKENIZER_JSON, ModelFiles, vocabulary_names
from padwise.checkpoint.vocabulary import roles_in_file
from padwise.errors import ModelError, first_line

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedTokenizerBase


SMALL_FILE_SUFFIXES = (".json", ".txt", ".model", ".spm", ".tiktoken", ".codes", ".jinja", ".py")
_NO_VOCABULARY_FILE = re.compile(
    r"(config|tokens|map|index)\.json$|\.(py|md|jinja|safetensors)$|^(\.|LICENSE|NOTICE|pytorch_model|training_args)"
)
_ANY_TEXT = "Text with spaces,\na line break and a rare character: \U00013000"


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Hold back transformers' advice while loading: what matters in it comes back as findings."""
    from transformers.utils import logging

    level = logging.get_verbosity()
    logging.set_verbosity(logging.CRITICAL)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.set_verbosity(level)


def load_config(files: ModelFiles, *, trust_remote_code: bool) -> "PreTrainedConfig | None":
    """Load config.json with its class defaults. Return None if there is none, or transformers lacks its class."""
    from transformers import CONFIG_MAPPING, AutoConfig

    document = _without_malformed_ids(files.document(CONFIG))
    model_type = document.get("model_type")
    try:
        with quiet_transformers():
            if trust_remote_code and "AutoConfig" in document.get("auto_map", {}):
                return AutoConfig.from_pretrained(files.folder, trust_remote_code=True)
            if not isinstance(model_type, str) or model_type not in CONFIG_MAPPING:
                return None
            config = CONFIG_MAPPING[model_type].from_dict(_with_special_floats(document))
    except Exception as error:  # config classes validate with whatever they like
        raise ModelError(f"transformers rejects it ({' '.join(str(error).split())[:200]})") from error
    config.name_or_path = files.name  # AutoTokenizer picks a class by it
    return config


def _with_special_floats(value: Any) -> Any:
    """Read `{"__float__": "Infinity"}`, as transformers writes the floats that JSON lacks."""
    if isinstance(value, list):
        return list(map(_with_special_floats, value))
    if not isinstance(value, dict):
        return value
    if list(value) == ["__float__"]:
        return float(value["__float__"])
    return {key: _with_special_floats(each) for key, each in value.items()}


def load_tokenizer(
    files: ModelFiles, config: "PreTrainedConfig", *, leave_out: Collection[str], trust_remote_code: bool
) -> "PreTrainedTokenizerBase":
    """Return the tokenizer that AutoTokenizer builds from the files, as if those in `leave_out` were not there."""
    from transformers import AutoTokenizer, PreTrainedConfig, TokenizersBackend

    try:
        with quiet_transformers(), _folder_without(files, leave_out) as folder:
            if files.is_single_file:
                [(name, path)] = files.paths.items()
                return _usable(TokenizersBackend.from_pretrained(folder, **roles_in_file(name, path)))
            if config is None and "tokenizer_class" not in files.document(TOKENIZER_CONFIG):
                return _usable(TokenizersBackend.from_pretrained(folder))
            config = config or PreTrainedConfig()
            tokenizer = AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=trust_remote_code)
            if TOKENIZER_CONFIG in leave_out:  # its class is then a guess, and may not suit the vocabulary
                tokenizer.encode(_ANY_TEXT)
            return _usable(tokenizer)
    except Exception as error:  # tokenizer classes raise anything on files that they do not expect
        raise ModelError(first_line(error)) from error


def _usable(tokenizer: "PreTrainedTokenizerBase") -> "PreTrainedTokenizerBase":
    """Return the tokenizer. Raise now for what transformers accepts on loading, and fails on when it encodes."""
    if not isinstance(tokenizer.model_max_length, int | float):
        raise ValueError(f"model_max_length is {tokenizer.model_max_length!r}, and should be a number")
    model = getattr(getattr(tokenizer, "backend_tokenizer", None), "model", None)
    if type(model).__name__ == "WordPiece" and model and model.token_to_id(model.unk_token) is None:
        raise ValueError(f"its vocabulary lacks {model.unk_token}")
    return tokenizer


def lacks_vocabulary(files: ModelFiles) -> bool:
    """Tell whether the vocabulary is missing. A tokenizer of bytes or characters names no file, and lacks none."""
    names = vocabulary_names(files)
    if files.vocabularies:
        return False
    if not names:
        return names is None or _names_base_class(files)
    return any(name not in files.paths for name in names)


def _names_base_class(files: ModelFiles) -> bool:
    """Tell whether the config names a class such as PreTrainedTokenizer, which names no file and has no tokens."""
    import transformers

    named = getattr(transformers, files.document(TOKENIZER_CONFIG)["tokenizer_class"])
    return not named.__module__.startswith("transformers.models.")


def is_made_up(files: ModelFiles, tokenizer: "PreTrainedTokenizerBase") -> bool:
    """Tell whether transformers found no vocabulary that it reads, and built a tokenizer of special tokens alone."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None or TOKENIZER_JSON in files.paths:
        return False
    return bool(backend.get_vocab_size(with_added_tokens=False) <= len(tokenizer.added_tokens_decoder))


def lacks_named_vocabulary(files: ModelFiles) -> bool:
    """Tell whether no file that the tokenizer's class reads is there, whatever others look like a vocabulary."""
    names = vocabulary_names(files)
    return bool(names) and files.paths.keys().isdisjoint([TOKENIZER_JSON, *(names or ())])


def may_hold_own_vocabulary(files: ModelFiles) -> bool:
    """Tell whether any file could be a vocabulary for the tokenizer's own code. A hub model may always have one."""
    return not files.is_local or any(not _NO_VOCABULARY_FILE.search(name) for name in files.paths)


@contextmanager
def _folder_without(files: ModelFiles, leave_out: Collection[str]) -> Iterator[Path]:
    if files.folder and not leave_out:
        yield files.folder
        return
    with tempfile.TemporaryDirectory(prefix="padwise-") as scratch:
        for name, path in files.paths.items():
            if name not in leave_out and name.endswith(SMALL_FILE_SUFFIXES):
                shutil.copyfile(path, Path(scratch, name))
        yield Path(scratch)


def _without_malformed_ids(document: Mapping[str, Any]) -> dict[str, Any]:
    """Blank each mistyped id in a copy of a config, so that it is one finding and not the end of the check."""
    cleaned: dict[str, Any] = {}
    for key, value in document.items():
        if isinstance(value, dict):
            cleaned[key] = _without_malformed_ids(value)
        else:
            cleaned[key] = None if key.endswith("_token_id") and not is_id_value(key, value) else value
    return cleaned


def is_id_value(key: str, value: object) -> bool:
    """Tell whether a config's `*_token_id` has a type that transformers can use. Only EOS may be a list."""
    values = value if isinstance(value, list) and key.endswith("eos_token_id") else [value]
    return value is None or all(type(item) is int for item in values)
