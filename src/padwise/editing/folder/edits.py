"""Carry out each kind of edit on a folder, in every file that it concerns."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from padwise.audit.fixes import (
    AddStop,
    AddToken,
    CopyFiles,
    Edit,
    GrowRows,
    MatchWhole,
    SetKey,
    SetRole,
    SetRoleId,
    SetTemplate,
)
from padwise.checkpoint.checkpoint import token_text
from padwise.checkpoint.files import (
    ADDED_TOKENS,
    CONFIG,
    GENERATION_CONFIG,
    TOKEN_MAP,
    TOKENIZER_CONFIG,
    TOKENIZER_JSON,
)
from padwise.checkpoint.settings import config_setting, ids_in
from padwise.checkpoint.spec import build_spec
from padwise.checkpoint.stops import configured_stop_ids
from padwise.editing.change import CannotEdit, FileChange
from padwise.editing.folder.draft import WEIGHT_SUFFIXES, FolderDraft
from padwise.editing.new_rows import Start, require_editable
from padwise.editing.new_tokens import next_ids, require_free_role
from padwise.editing.token_plan import TokenPlan
from padwise.errors import PadwiseWarning

_WHOLE = {"single_word": False, "normalized": False}
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_SPECIAL = {**dict.fromkeys(_FLAGS, False), "special": True}  # the flags of a new special token
_EXTRA_KEYS = ("additional_special_tokens", "extra_special_tokens")


def edit_folder(draft: FolderDraft, edit: Edit) -> FolderDraft:
    match edit:
        case SetKey(file, key, value):
            return draft.set(file, key, value)
        case SetRole(role, token):
            return _name_role(draft, role, token)
        case SetRoleId(role, token_id):
            return _write_role_id(draft, role, token_id)
        case AddStop(token_id):
            return _add_stop(draft, token_id)
        case MatchWhole(token):
            return _match_whole(draft, token)
        case SetTemplate(text, tool_text):
            return draft.with_template(text, tool_text)
        case CopyFiles(paths):
            return draft.with_files(paths)
        case GrowRows(rows):
            return _start_afresh(draft, range(build_spec(draft.checkpoint).embedding_rows or 0, rows), {})
        case AddToken(token, role):
            ids = next_ids(draft.checkpoint, [token])
            return add_in_folder(draft, TokenPlan(ids, new=ids, roles={role: token}, starts={}))
    raise CannotEdit("Only a GGUF file has token types.")


def add_in_folder(draft: FolderDraft, plan: TokenPlan) -> FolderDraft:
    """Add a plan's tokens to the tokenizer's files, start their rows, and give them their roles."""
    draft = _with_rows(_declare(draft, plan.new) if plan.new else draft, list(plan.ids.values()), plan.starts)
    for role, token in plan.roles.items():
        draft = _give_role(draft, role, token)
    return draft


def _declare(draft: FolderDraft, ids: Mapping[str, int]) -> FolderDraft:
    """Add special tokens to the tokenizer's files."""
    # Ids follow from the order in a file, so it must also list any earlier token that only another file has.
    entries = {i: _entry(token) for i, token in draft.checkpoint.require_tokenizer().added_tokens_decoder.items()}
    entries |= {i: {"content": text, **_SPECIAL} for text, i in ids.items()}
    entries = dict(sorted(entries.items()))
    if draft.has(TOKENIZER_JSON):
        saved = draft.document(TOKENIZER_JSON)
        listed = saved.get("added_tokens") or []
        last = max([len(saved["model"]["vocab"]) - 1, *(entry["id"] for entry in listed)])
        new = [{"id": i, **entry} for i, entry in entries.items() if i > last]
        draft = draft.set(TOKENIZER_JSON, "added_tokens", listed + new)
    decoder = draft.document(TOKENIZER_CONFIG).get("added_tokens_decoder")
    for token_id in ids.values() if decoder is not None else ():
        draft = draft.set(TOKENIZER_CONFIG, f"added_tokens_decoder.{token_id}", entries[token_id])
    if draft.has(ADDED_TOKENS) or (decoder is None and not draft.has(TOKENIZER_JSON)):
        for text, token_id in ids.items():
            draft = draft.set_path(ADDED_TOKENS, [text], None, token_id)

    lists = {
        (file, key): named
        for file in (TOKENIZER_CONFIG, TOKEN_MAP)
        for key in _EXTRA_KEYS
        if isinstance(named := draft.document(file).get(key), list)
    }
    for (file, key), named in (lists or {(TOKENIZER_CONFIG, _EXTRA_KEYS[0]): []}).items():
        draft = draft.set(file, key, [*named, *ids])
    return draft


def _give_role(draft: FolderDraft, role: str, token: str) -> FolderDraft:
    """Give a token a role, in the tokenizer and in the model's configs. A new EOS joins the stop ids."""
    token_id = draft.checkpoint.added_tokens[token].id
    if role == "eos" and build_spec(draft.checkpoint).architecture.generates:
        draft = _add_stop(draft, token_id)
    return _write_role_id(_name_role(draft, role, token), role, token_id)


def _with_rows(draft: FolderDraft, ids: Sequence[int], starts: Mapping[int, Start]) -> FolderDraft:
    """Start rows for new tokens. A tokenizer without a model needs none, and a model without weights needs spares."""
    source = draft.weights
    rows = build_spec(source).embedding_rows
    has_weights = any(name.endswith(WEIGHT_SUFFIXES) for name in source.files.paths) or not source.files.is_local
    if (rows and has_weights) or source.adapter or max(ids) >= (rows or 2**31):
        return _start_afresh(draft, ids, starts)
    if rows:
        warnings.warn(
            f"{source.name}: has no safetensors, so new tokens take spare rows as those are.", PadwiseWarning, 4
        )
    return draft


def _start_afresh(draft: FolderDraft, ids: Sequence[int], starts: Mapping[int, Start]) -> FolderDraft:
    """Give these ids new rows: spare ones, or else more."""
    if draft.has_separate_base:
        raise CannotEdit(f"The rows belong to the base model, {draft.source.files.name}. Edit that, or merge the two.")
    if (embeddings := draft.weights.embeddings) is None:
        raise CannotEdit(
            f"{draft.source.name}: has no safetensors with the embeddings, whose rows would have to change. "
            "Give the whole model; if it is in another format, save it again with transformers."
        )
    config, present = draft.document(CONFIG), max([len(embeddings.input), *(i + 1 for i in draft.fresh_ids)])
    nested = config.get("text_config") or {}
    require_editable(embeddings, rows := max(present, max(ids) + 1), {**config, **nested})
    sizes = [
        prefix + key
        for prefix, section in (("", config), ("text_config.", nested))
        for key, value in section.items()
        if key.endswith("vocab_size") and value == present
    ]
    for key in sizes or ["text_config.vocab_size" if nested else "vocab_size"]:
        draft = draft.set(CONFIG, key, rows)
    new = {*ids, *range(present, rows)}
    before, after = f"{present:,} rows", f"{rows:,} rows, {len(new):,} of them started anew"
    changes = [FileChange(table.file or "", table.name, before, after) for table in embeddings.tables]
    fresh = tuple(sorted({*draft.fresh_ids, *new}))
    return replace(draft, fresh_ids=fresh, starts={**draft.starts, **starts}, changes=(*draft.changes, *changes))


def _entry(token: Any) -> dict[str, Any]:
    return {"content": token.content, **{flag: getattr(token, flag) for flag in _FLAGS}}


def _name_role(draft: FolderDraft, role: str, token: str) -> FolderDraft:
    for file in [TOKENIZER_CONFIG, TOKEN_MAP] if draft.has(TOKEN_MAP) else [TOKENIZER_CONFIG]:
        if token_text(draft.document(file).get(f"{role}_token")) != token:
            draft = draft.set(file, f"{role}_token", token)
    return draft


def _write_role_id(draft: FolderDraft, role: str, token_id: int) -> FolderDraft:
    require_free_role(build_spec(draft.checkpoint), role)
    key, config = f"{role}_token_id", draft.document(CONFIG)
    is_usual = role in ("pad", "bos", "eos")
    places = [(CONFIG, key)] if draft.has(CONFIG) and (is_usual or key in config) else []
    places += [(CONFIG, f"text_config.{key}")] if key in (config.get("text_config") or {}) else []
    places += [(GENERATION_CONFIG, key)] if draft.has(GENERATION_CONFIG) and role in ("pad", "bos") else []
    for file, place in places:
        section = draft.document(file)["text_config"] if "." in place else draft.document(file)
        listed = section.get(key)
        draft = draft.set(file, place, [*listed, token_id] if isinstance(listed, list) else token_id)
    return draft


def _add_stop(draft: FolderDraft, token_id: int) -> FolderDraft:
    from transformers import GenerationConfig

    checkpoint = draft.checkpoint
    if not draft.has(GENERATION_CONFIG):  # which then replaces the model's config whole
        known = GenerationConfig().to_dict().keys() - {"transformers_version", "eos_token_id"}
        carried = {key: value for key, value in draft.document(CONFIG).items() if key in known and value is not None}
        for key in ("bos_token_id", "pad_token_id", "decoder_start_token_id"):
            carried |= dict.fromkeys([key], found[0]) if (found := ids_in(config_setting(checkpoint, key))) else {}
        for key, value in carried.items():
            draft = draft.set(GENERATION_CONFIG, key, value)
    stops = configured_stop_ids(checkpoint)
    return draft.set(GENERATION_CONFIG, "eos_token_id", list(dict.fromkeys([*stops, token_id])))


def _match_whole(draft: FolderDraft, token: str) -> FolderDraft:
    def mended(entry: Any) -> Any:
        return entry | _WHOLE if isinstance(entry, dict) and entry.get("content") == token else entry

    token_id = draft.checkpoint.id_of(token)
    fresh = {"content": token, **_SPECIAL}
    if (decoder := draft.document(TOKENIZER_CONFIG).get("added_tokens_decoder")) is not None:
        stored = decoder.get(str(token_id), fresh)
        draft = draft.set(TOKENIZER_CONFIG, f"added_tokens_decoder.{token_id}", mended(stored))
    if draft.has(TOKENIZER_JSON) or decoder is None:
        listed = list(map(mended, draft.document(TOKENIZER_JSON).get("added_tokens") or []))
        if all(entry["content"] != token for entry in listed):
            listed.append({"id": token_id, **fresh})
        draft = draft.set(TOKENIZER_JSON, "added_tokens", sorted(listed, key=lambda entry: entry["id"]))
    for file in (TOKENIZER_CONFIG, TOKEN_MAP):
        for key, value in draft.document(file).items():
            draft = draft.set_path(file, [key], value, new) if (new := _each(mended, value)) != value else draft
    return draft


def _each(change: Any, value: Any) -> Any:
    return list(map(change, value)) if isinstance(value, list) else change(value)
