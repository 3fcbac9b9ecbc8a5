"""Gather a `Checkpoint` from a hub id, a folder, one file or loaded objects."""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, TypeGuard

from typing_extensions import Unpack

from padwise.checkpoint.checkpoint import NO_BASE, NO_VOCABULARY, OWN_TOKENIZER, TRUST_CODE, Checkpoint
from padwise.checkpoint.conventions import Conventions
from padwise.checkpoint.files import (
    ADAPTER_CONFIG,
    CONFIG,
    GENERATION_CONFIG,
    PROCESSOR_CONFIGS,
    TOKENIZER_CONFIG,
    ModelFiles,
    describe_damage,
    find_files,
    unreadable_error,
)
from padwise.checkpoint.gguf.file import Gguf
from padwise.checkpoint.gguf.tokenizer import gguf_tokenizer
from padwise.checkpoint.hidden_torch import show_torch
from padwise.checkpoint.loading import (
    is_made_up,
    lacks_named_vocabulary,
    lacks_vocabulary,
    load_config,
    load_tokenizer,
    may_hold_own_vocabulary,
)
from padwise.checkpoint.origin import tokenizer_origin
from padwise.checkpoint.vocabulary import damaged_vocabularies
from padwise.checkpoint.weights.adapter import Adapter
from padwise.errors import ModelError
from padwise.options import (
    LoadedModel,
    LoadedProcessor,
    LoadedTokenizer,
    ModelOptions,
    Name,
    TokenizerSource,
    require_among,
)

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase


ModelSource: TypeAlias = Name | LoadedModel | LoadedTokenizer | LoadedProcessor | Checkpoint


def read_checkpoint(
    model: ModelSource | Gguf, *, conventions: Conventions | None = None, **options: Unpack[ModelOptions]
) -> Checkpoint:
    """Open a hub id, a path, or a loaded model or tokenizer, in order to use it. Downloads no weights."""
    require_among(options, ModelOptions)
    checkpoint = read_available(model, **options)
    require_usable(checkpoint)
    return replace(checkpoint, declared=conventions) if conventions else checkpoint


def read_with_original(
    model: ModelSource, against: ModelSource | None, base: Name | None, options: ModelOptions
) -> tuple[Checkpoint, Checkpoint | None]:
    """Read a model for an audit, and the one to compare it with. `base` is for the first of them that is an adapter."""
    if against is None:
        return read_available(model, base=base, **options), None
    base_of_original = None
    if base is not None and not _is_adapter(model, options.get("revision")):
        base, base_of_original = None, base
    checkpoint = read_available(model, base=base, **options)
    # An adapter has its own tokens and template to offer, even without its base.
    original = read_available(against, base=base_of_original, trust_remote_code=options.get("trust_remote_code", False))
    original.require_readable()
    return checkpoint, original


def require_usable(checkpoint: Checkpoint) -> None:
    checkpoint.require_readable()
    name = checkpoint.tokenizer_files.name
    if checkpoint.base_problem:
        raise ModelError(checkpoint.base_problem)
    if checkpoint.tokenizer_problem == OWN_TOKENIZER:
        raise ModelError(f"{name}: its tokenizer is code that comes with the model. {TRUST_CODE}")
    if checkpoint.needs_tokenizer_code and checkpoint.tokenizer is not None:
        raise ModelError(
            f"{name}: {stand_in_notice(checkpoint)} {TRUST_CODE} To do without that code, take auto_map out of a "
            f"copy's {TOKENIZER_CONFIG}, or pass a loaded tokenizer as tokenizer=."
        )


def stand_in_notice(checkpoint: Checkpoint) -> str:
    return (
        f"Its tokenizer is code that comes with the model, and transformers' {type(checkpoint.tokenizer).__name__} "
        "stands in for it. That may give other ids."
    )


def read_available(
    model: ModelSource | ModelFiles | Gguf,
    *,
    tokenizer: TokenizerSource | ModelFiles | None = None,
    chat_template: str | os.PathLike[str] | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
    base: Name | ModelFiles | None = None,
) -> Checkpoint:
    """Read a model for an audit, in which an adapter may lack its base, and a tokenizer may be code that is not run."""
    if isinstance(model, Checkpoint):
        return model
    processor = next(filter(_is_processor, (tokenizer, model)), None)
    model, tokenizer = _without_processor(model), _without_processor(tokenizer)
    unreadable: dict[str, str] = {}
    config = loaded_model = adapter = gguf = None
    base_problem = ""
    if isinstance(model, Gguf):
        files, gguf = ModelFiles(str(model.path), {model.path.name: model.path}), model
    elif _is_name(model):
        files = find_files(model, revision, with_code=trust_remote_code)
        if ADAPTER_CONFIG in files.paths:
            adapter = Adapter(files)
            tokenizer = tokenizer or (files if files.vocabularies else None)
            files, base_problem = _base_of(adapter, base, trust_remote_code)
        if any(each.paths.keys() & PROCESSOR_CONFIGS for each in (files, adapter.files if adapter else files)):
            show_torch()  # Many processors need it.
        gguf = _gguf(files, unreadable)
        config = _config(files, unreadable, trust_remote_code)
    elif _is_tokenizer(model):
        files, tokenizer = ModelFiles(model.name_or_path or type(model).__name__), tokenizer or model
    elif _is_model(inner := getattr(model, "module", model)):  # inside DistributedDataParallel
        loaded_model, config = inner, inner.config
        files = ModelFiles(config.name_or_path or type(loaded_model).__name__)
    else:
        raise ModelError(f"A model is a hub id, a path or a loaded transformers model, not {type(model).__name__}.")
    if base is not None and adapter is None:
        raise ModelError(f"{files.name}: is no adapter's folder, so it has no base. Leave out --base.")

    if tokenizer is None:
        tokenizer_files = (
            files if loaded_model is None else tokenizer_origin(loaded_model, revision, with_code=trust_remote_code)
        )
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
    if base_problem and tokenizer_files is files:
        problem = NO_BASE
    elif tokenizer_files.gguf:
        tokenizer, problem = _gguf_tokenizer(gguf if tokenizer_files is files else _gguf(tokenizer_files, unreadable))
    elif not _is_tokenizer(tokenizer):
        own_config = config if tokenizer_files is files else _config(tokenizer_files, {}, trust_remote_code)
        tokenizer, problem = _tokenizer(tokenizer_files, own_config, unreadable, trust_remote_code)
    template = None if chat_template is None else template_text(chat_template)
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
        adapter,
        gguf,
        base_problem,
        processor=processor,
    )


def _is_adapter(model: ModelSource, revision: str | None) -> bool:
    return _is_name(model) and ADAPTER_CONFIG in find_files(model, revision).paths


def reader_of(checkpoint: Checkpoint) -> Callable[[], Checkpoint]:
    """Return a function that reads the same model in another process, from any folder, and at the same commit."""

    def name(files: ModelFiles) -> str:
        return str(Path(files.name).expanduser().absolute()) if files.is_local else files.name

    own, tokenizer = checkpoint.named_files, checkpoint.tokenizer_files
    return partial(
        read_available,  # since this process has said what is missing
        name(own),
        tokenizer=None if tokenizer in (own, checkpoint.files) else name(tokenizer),
        chat_template=checkpoint.given_template,
        revision=own.commit,
        trust_remote_code=checkpoint.trust_remote_code,
    )


def _base_of(adapter: Adapter, given: Name | ModelFiles | None, with_code: bool) -> tuple[ModelFiles, str]:
    """Return the base's files, or empty ones and the reason. A base that the user gave has to be there."""
    if reason := adapter.files.unreadable.get(ADAPTER_CONFIG):
        raise unreadable_error(adapter.files.name, ADAPTER_CONFIG, reason)
    if given is not None:
        return find_files(given, with_code=with_code), ""
    try:
        return adapter.find_base(with_code=with_code), ""
    except ModelError as error:
        return ModelFiles(adapter.base_name or "its base"), str(error)


def _is_name(value: object) -> TypeGuard[Name | ModelFiles]:
    return isinstance(value, str | os.PathLike | ModelFiles)


def _is_model(value: object) -> TypeGuard["PreTrainedModel"]:
    return hasattr(value, "config")


def _without_processor(value: Any) -> Any:
    return value.tokenizer if _is_processor(value) else value


def _is_processor(value: object) -> bool:
    return hasattr(value, "tokenizer") and (hasattr(value, "image_processor") or hasattr(value, "feature_extractor"))


def _is_tokenizer(value: object) -> TypeGuard["PreTrainedTokenizerBase"]:
    return hasattr(value, "added_tokens_decoder")


def _config(files: ModelFiles, unreadable: dict[str, str], trust_remote_code: bool) -> "PreTrainedConfig | None":
    try:
        return load_config(files, trust_remote_code=trust_remote_code)
    except ModelError as error:
        unreadable[CONFIG] = str(error)
        return None


def _gguf(files: ModelFiles, unreadable: dict[str, str]) -> Gguf | None:
    if (path := files.gguf) is None:
        return None
    try:
        return Gguf.read(path)
    except OSError as error:
        raise ModelError(f"{path}: cannot be read ({error.strerror}). Check its permissions.") from error
    except ValueError as error:
        unreadable[path.name] = describe_damage(path, error)
        return None


def _gguf_tokenizer(gguf: Gguf | None) -> tuple["PreTrainedTokenizerBase | None", str]:
    try:
        return (gguf_tokenizer(gguf), "") if gguf else (None, "the tokenizer cannot be loaded")
    except ModelError as error:
        return None, str(error)


def _tokenizer(
    files: ModelFiles, config: "PreTrainedConfig", unreadable: dict[str, str], trust_remote_code: bool
) -> tuple["PreTrainedTokenizerBase | None", str]:
    """Return the tokenizer, or None and the reason. Files that prove to be broken are added to `unreadable`."""
    if not files.paths:
        return None, "the model does not say where its tokenizer is"
    has_code = files.has_tokenizer_code
    if lacks_vocabulary(files):
        if not has_code or not may_hold_own_vocabulary(files):
            return None, NO_VOCABULARY  # transformers would make one up, and renumber the special tokens
        if not trust_remote_code:
            return None, OWN_TOKENIZER
    try:
        tokenizer = load_tokenizer(files, config, leave_out=unreadable, trust_remote_code=trust_remote_code)
        return (None, NO_VOCABULARY) if not has_code and is_made_up(files, tokenizer) else (tokenizer, "")
    except ModelError as error:
        if has_code and not trust_remote_code:
            return None, OWN_TOKENIZER
        if has_code and not files.vocabularies:
            return None, f"the tokenizer's own code fails ({error}), and its vocabulary may be missing"
        damaged = damaged_vocabularies(files)
        if not damaged and files.vocabularies == ["vocab.json"] and "merges.txt" not in files.paths:
            damaged = {"merges.txt": "it is missing, and vocab.json is only half of a BPE"}
        if not damaged and not has_code and lacks_named_vocabulary(files):
            return None, NO_VOCABULARY
        suspect = TOKENIZER_CONFIG if TOKENIZER_CONFIG in files.paths else next(iter(files.vocabularies), CONFIG)
        unreadable |= damaged or {
            suspect: unreadable.get(suspect, f"transformers cannot build a tokenizer from it ({error})")
        }
    if damaged and set(files.vocabularies) - damaged.keys():  # a second copy of the vocabulary may be whole
        with suppress(ModelError):
            return load_tokenizer(files, config, leave_out=unreadable, trust_remote_code=trust_remote_code), ""
    return None, "the tokenizer cannot be loaded"


def template_text(template: str | os.PathLike[str]) -> str:
    """Read a template that is given as its text, or as the path of a file."""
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
