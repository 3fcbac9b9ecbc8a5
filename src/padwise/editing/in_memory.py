"""Add tokens to a loaded model and tokenizer. `resize_token_embeddings` would tie heads and drop spare rows."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from tokenizers import AddedToken
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from padwise.checkpoint.checkpoint import Checkpoint
from padwise.checkpoint.stops import configured_stop_ids
from padwise.checkpoint.weights.tensors import Rows, as_rows
from padwise.editing.change import CannotEdit
from padwise.editing.new_rows import require_editable, start_rows
from padwise.editing.token_plan import TokenPlan


def add_in_memory(checkpoint: Checkpoint, plan: TokenPlan) -> None:
    """Add a plan's tokens to a loaded model and tokenizer. All that can fail comes before the first change."""
    model, tokenizer, embeddings = checkpoint.model, checkpoint.tokenizer, checkpoint.embeddings
    if hasattr(model, "peft_config"):
        raise CannotEdit("The model has a PEFT adapter already. Add the tokens first, and then the adapter.")
    if model is None or embeddings is None:
        raise CannotEdit(f"padwise finds no token embeddings in {type(model).__name__}. Resize it by hand.")
    present = len(embeddings.input)
    rows = max(present, max(plan.ids.values()) + 1)
    require_editable(embeddings, rows, model.config.get_text_config().to_dict())
    ids = sorted({*plan.ids.values(), *range(present, rows)})
    started = start_rows(embeddings, ids, checkpoint.token_count or present, plan.starts)
    tensors = model.state_dict(keep_vars=True)
    replacements = {id(tensors[name]): _with_rows(tensors[name], rows, ids, values) for name, values in started.items()}

    stop_ids = configured_stop_ids(checkpoint)
    if _declare(copy.deepcopy(tokenizer), plan) != plan.new:
        raise CannotEdit("The tokenizer's ids have gaps, and it would number the tokens wrongly. Add them on disk.")
    _declare(tokenizer, plan)
    _replace(model, replacements, present, rows)
    for role, token in plan.roles.items():
        _write_role(model, role, plan.ids[token], stop_ids)


def _with_rows(old: Any, rows: int, ids: Sequence[int], values: Rows) -> Any:
    table = old.detach().reshape(as_rows(old.shape))
    new = torch.cat([table, table.new_empty(rows - len(table), *table.shape[1:])])
    new[ids] = torch.from_numpy(values).to(new)
    new = new if new.ndim == old.ndim else new[None]
    return torch.nn.Parameter(new, old.requires_grad) if isinstance(old, torch.nn.Parameter) else new


def _declare(tokenizer: PreTrainedTokenizerBase, plan: TokenPlan) -> dict[str, int]:
    added = [AddedToken(token, special=True, normalized=False) for token in plan.new]
    tokenizer.add_special_tokens({"extra_special_tokens": added}, replace_extra_special_tokens=False)
    for role, token in plan.roles.items():
        setattr(tokenizer, f"{role}_token", token)
    return {token: tokenizer.convert_tokens_to_ids(token) for token in plan.new}


def _replace(model: PreTrainedModel, replacements: Mapping[int, Any], present: int, rows: int) -> None:
    """Put the new tensors into the model. They are matched by identity, so that what was tied stays tied."""
    owners = []
    for module in model.modules():
        own = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
        owners += [(module, name, tensor) for name, tensor in own if id(tensor) in replacements]
    for module, name, tensor in owners:
        setattr(module, name, replacements[id(tensor)])
        for size in ("num_embeddings", "out_features"):
            if getattr(module, size, None) == present:
                setattr(module, size, rows)
    for holder in (*model.modules(), *_configs(model)):
        for key in [key for key, value in vars(holder).items() if key.endswith("vocab_size") and value == present]:
            setattr(holder, key, rows)


def _configs(model: PreTrainedModel) -> list[Any]:
    found = [model.config.get_text_config(), *(each.config for each in model.modules() if hasattr(each, "config"))]
    return list({id(config): config for config in found}.values())


def _write_role(model: PreTrainedModel, role: str, token_id: int, stop_ids: Sequence[int]) -> None:
    key = f"{role}_token_id"
    for config in (config for config in _configs(model) if hasattr(config, key)):
        setattr(config, key, [*listed, token_id] if isinstance(listed := getattr(config, key), list) else token_id)
    if role in ("pad", "bos", "eos") and (generation := getattr(model, "generation_config", None)) is not None:
        setattr(generation, key, list(dict.fromkeys([*stop_ids, token_id])) if role == "eos" else token_id)
    if role == "pad" and getattr(model.get_input_embeddings(), "padding_idx", None) is not None:
        model.get_input_embeddings().padding_idx = token_id  # the old pad's row would stay frozen
