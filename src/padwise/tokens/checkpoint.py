"""Gather what a model says about its tokens, from files or from loaded objects, without judging it."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from padwise.errors import ModelError, TemplateError
from padwise.tokens.chat_format import ChatFormat, learn_format
from padwise.tokens.files import (
    CONFIG,
    GENERATION_CONFIG,
    TEMPLATE_FILE,
    TOKEN_MAP,
    TOKENIZER_CONFIG,
    ModelFiles,
    find_files,
)
from padwise.tokens.loading import load_config, load_tokenizer, needs_vocabulary
from padwise.tokens.template import ChatTemplate
from padwise.tokens.vocabulary import damaged_vocabularies

ROLES = ("pad", "bos", "eos", "unk", "cls", "sep", "mask")


@dataclass(frozen=True)
class AddedToken:
    id: int
    special: bool


@dataclass(frozen=True)
class Checkpoint:
    """A model's configs, tokenizer and template. Any of them may be missing or broken."""

    files: ModelFiles
    tokenizer_files: ModelFiles
    config: Any = None  # transformers' config object
    tokenizer: Any = None  # transformers' tokenizer object
    model: Any = None  # the caller's own, if they passed a loaded model
    unreadable: Mapping[str, str] = field(default_factory=dict)  # file name -> reason
    tokenizer_problem: str = ""  # why there is no tokenizer
    given_template: str | None = None
    revision: str | None = None
    trust_remote_code: bool = False

    @property
    def name(self) -> str:
        return self.files.name

    @property
    def backend(self) -> Any:
        """The `tokenizers` pipeline; None without a tokenizer, or with one that is written in Python."""
        return getattr(self.tokenizer, "backend_tokenizer", None)

    @cached_property
    def role_texts(self) -> dict[str, str]:
        """The text of each role that has a token."""
        if self.tokenizer is not None:
            named = {role: getattr(self.tokenizer, f"{role}_token") for role in ROLES}
        else:
            documents = map(self.tokenizer_files.document, (TOKEN_MAP, TOKENIZER_CONFIG))
            merged = {key: value for document in documents for key, value in document.items()}
            named = {role: token_text(merged.get(f"{role}_token")) for role in ROLES}
        return {role: str(text) for role, text in named.items() if text}

    @cached_property
    def added_tokens(self) -> dict[str, AddedToken]:
        """The tokens that are matched in text before the vocabulary is."""
        if self.tokenizer is None:
            declared = self.tokenizer_files.document(TOKENIZER_CONFIG).get("added_tokens_decoder", {})
            return {t["content"]: AddedToken(int(i), bool(t.get("special"))) for i, t in declared.items()}
        named = set(self.tokenizer.all_special_tokens)
        return {
            token.content: AddedToken(index, token.special or token.content in named)
            for index, token in self.tokenizer.added_tokens_decoder.items()
        }

    def id_of(self, text: str) -> int | None:
        if text in self.added_tokens:
            return self.added_tokens[text].id
        return None if self.backend is None else self.backend.token_to_id(text)

    def text_of(self, token_id: int) -> str | None:
        if self.backend is not None:
            return self.backend.id_to_token(token_id) if 0 <= token_id < 2**32 else None
        return next((text for text, token in self.added_tokens.items() if token.id == token_id), None)

    @cached_property
    def template(self) -> ChatTemplate | None:
        files = self.tokenizer_files
        source = next((f for f in (TEMPLATE_FILE, TOKENIZER_CONFIG) if "chat_template" in files.document(f)), None)
        stored: Any
        if self.given_template is not None:
            stored, source = self.given_template, "the given template"
        elif self.tokenizer is not None:
            stored = self.tokenizer.chat_template
        else:
            stored = files.document(source or "").get("chat_template")
        if isinstance(stored, list):
            stored = {entry.get("name"): entry.get("template") for entry in stored if isinstance(entry, dict)}
        if not stored:
            return None
        by_name = stored if isinstance(stored, dict) else {"default": stored}
        if self.tokenizer is not None:
            variables = self.tokenizer.special_tokens_map
        else:
            variables = {f"{role}_token": text for role, text in self.role_texts.items()}
        default = by_name.get("default") or "{{ raise_exception('none of its named templates is the default') }}"
        return ChatTemplate(str(default), by_name.get("tool_use"), variables, source or "the loaded tokenizer")

    @cached_property
    def chat(self) -> ChatFormat | TemplateError | None:
        """What the template writes, or why it cannot; None without one."""
        try:
            return None if self.template is None else learn_format(self.template, self.added_tokens.keys())
        except TemplateError as error:
            return error

    def require_readable(self) -> None:
        """Raise if a file is broken: values read around it could be wrong without a sign."""
        for file, reason in self.unreadable.items():
            raise ModelError(f"{self.name}: {file} cannot be read: {reason}. Repair it, or download it again.")

    def require_backend(self) -> Any:
        if self.backend is None:
            raise ModelError(f"{self.tokenizer_files.name}: {self.backend_problem}. {_OTHER_TOKENIZER}")
        return self.backend

    @property
    def backend_problem(self) -> str:
        return self.tokenizer_problem or f"{type(self.tokenizer).__name__} is not built on the tokenizers library"


NO_VOCABULARY = "there is no vocabulary file"
_OTHER_TOKENIZER = "Name another tokenizer with --tokenizer (tokenizer= in Python)."


def token_text(value: object) -> str | None:
    """A token as configs store it: a string, or an object with a `content`."""
    text = value.get("content") if isinstance(value, dict) else value
    return text if isinstance(text, str) else None


def read_checkpoint(
    model: Any,
    *,
    tokenizer: Any = None,
    chat_template: str | os.PathLike[str] | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
) -> Checkpoint:
    """Read a hub id, a path, or a loaded model or tokenizer. Downloads no weights."""
    if isinstance(model, Checkpoint):
        return model
    unreadable: dict[str, str] = {}
    config = loaded_model = None
    if _is_name(model):
        files = find_files(model, revision, with_code=trust_remote_code)
        config = _config(files, unreadable, trust_remote_code)
    elif _is_tokenizer(model):
        files, tokenizer = ModelFiles(model.name_or_path or type(model).__name__), tokenizer or model
    elif hasattr(getattr(model, "module", model), "config"):
        loaded_model = getattr(model, "module", model)  # inside DistributedDataParallel
        config = loaded_model.config
        files = ModelFiles(config.name_or_path or type(loaded_model).__name__)
    else:
        raise ModelError(f"A model is a hub id, a path or a loaded transformers model, not {type(model).__name__}.")

    if tokenizer is None:
        tokenizer_files = files if loaded_model is None else _files_beside(config, revision, trust_remote_code)
    elif _is_name(tokenizer):
        tokenizer_files = find_files(tokenizer, with_code=trust_remote_code)
    elif _is_tokenizer(tokenizer):
        tokenizer_files = ModelFiles(tokenizer.name_or_path or type(tokenizer).__name__)
    else:
        raise ModelError(f"tokenizer= is a hub id, a path or a transformers tokenizer, not {type(tokenizer).__name__}.")

    model_configs = (CONFIG, GENERATION_CONFIG)
    unreadable |= {file: why for file, why in files.unreadable.items() if file in model_configs}
    unreadable |= {file: why for file, why in tokenizer_files.unreadable.items() if file not in model_configs}
    problem = ""
    if not _is_tokenizer(tokenizer):
        own_config = config if tokenizer_files is files else _config(tokenizer_files, {}, trust_remote_code)
        tokenizer, problem = _tokenizer(tokenizer_files, own_config, unreadable, trust_remote_code)
    template = None if chat_template is None else _template_text(chat_template)
    return Checkpoint(
        files,
        tokenizer_files,
        config,
        tokenizer,
        loaded_model,
        unreadable,
        problem,
        template,
        revision,
        trust_remote_code,
    )


def _is_name(value: object) -> bool:
    return isinstance(value, str | os.PathLike)


def _is_tokenizer(value: object) -> bool:
    return hasattr(value, "added_tokens_decoder")


def _files_beside(config: Any, revision: str | None, trust_remote_code: bool) -> ModelFiles:
    """The files that a loaded model came from; none if it was built in memory, or they are gone."""
    try:
        return find_files(config.name_or_path, revision, with_code=trust_remote_code)
    except ModelError:
        return ModelFiles(config.name_or_path or type(config).__name__)


def _config(files: ModelFiles, unreadable: dict[str, str], trust_remote_code: bool) -> Any:
    try:
        return load_config(files, trust_remote_code=trust_remote_code)
    except ModelError as error:
        unreadable[CONFIG] = str(error)
        return None


def _tokenizer(files: ModelFiles, config: Any, unreadable: dict[str, str], trust_remote_code: bool) -> tuple[Any, str]:
    """The tokenizer, or None and the reason. Files that prove to be broken are added to `unreadable`."""
    if not files.paths:
        return None, "the model does not say where its tokenizer is"
    if not files.vocabularies and needs_vocabulary(files):
        return None, NO_VOCABULARY  # transformers would make one up, and renumber the special tokens
    try:
        return load_tokenizer(files, config, leave_out=unreadable, trust_remote_code=trust_remote_code), ""
    except ModelError as error:
        if "auto_map" in files.document(TOKENIZER_CONFIG) and not trust_remote_code:
            raise ModelError(
                f"{files.name}: its tokenizer is code that comes with the model. "
                "Read that code, then pass --trust-remote-code (trust_remote_code=True in Python)."
            ) from error
        damaged = damaged_vocabularies(files)
        if not damaged and files.vocabularies == ["vocab.json"] and "merges.txt" not in files.paths:
            damaged = {"merges.txt": "it is missing, and vocab.json is only half of a BPE"}
        suspect = TOKENIZER_CONFIG if TOKENIZER_CONFIG in files.paths else next(iter(files.vocabularies), CONFIG)
        unreadable |= damaged or {suspect: f"transformers cannot build a tokenizer from it ({error})"}
    if damaged and set(files.vocabularies) - damaged.keys():  # a second copy of the vocabulary may be whole
        try:
            return load_tokenizer(files, config, leave_out=unreadable, trust_remote_code=trust_remote_code), ""
        except ModelError:
            pass
    return None, "the tokenizer cannot be loaded"


def _template_text(template: str | os.PathLike[str]) -> str:
    """A template given as its text, or as the path of a file."""
    if isinstance(template, str) and ("{{" in template or "{%" in template):
        return template
    try:
        text = Path(template).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        reason = getattr(error, "strerror", "it is not UTF-8")
        raise ModelError(f"{template}: cannot read this chat template ({reason}). Give a Jinja file.") from error
    if not text.strip():
        raise ModelError(f"{template}: this chat template is empty. Give a Jinja file.")
    return text
