"""`add_tokens`: new special tokens and their embedding rows, in loaded objects or in a copy on disk."""

import os
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from typing_extensions import Unpack

from padwise.checkpoint.checkpoint import Checkpoint
from padwise.checkpoint.lora_setting import lora_setting, token_indices_setting
from padwise.checkpoint.reading import ModelSource, read_available, read_checkpoint
from padwise.checkpoint.spec import build_spec
from padwise.editing.change import CannotEdit, FileChange
from padwise.editing.folder.draft import FolderDraft
from padwise.editing.folder.edits import add_in_folder
from padwise.editing.source import inputs_of, require_files, require_whole
from padwise.editing.token_plan import TokenPlan, plan_tokens
from padwise.errors import PadwiseError, require_torch
from padwise.options import CheckpointOptions, TokenizerSource, require_among, with_options
from padwise.records.outputs.folder import atomic_folder, check_folder_target


@dataclass(frozen=True)
class AddedTokens:
    """What `add_tokens` did.

    Attributes:
        ids: Each token's id.
        rows_before: The embedding rows that the model had. None for a tokenizer without a model.
        rows: The rows that it has now.
        trainable_token_indices: The value for PEFT's `LoraConfig` that trains only the new rows. It works under
            Trainer, and makes TRL's `SFTTrainer` crash.
        changes: The edits to files.
        kl_divergence: With `verify`, the mean KL divergence of the predictions before and after. None for a model that
            predicts no tokens, whose hidden states were found to be as before.
        lora_setting: Arguments for `LoraConfig`, as text, that train the new tokens' rows.
    """

    ids: Mapping[str, int]
    rows_before: int | None
    rows: int | None
    trainable_token_indices: list[int] | dict[str, list[int]]
    changes: tuple[FileChange, ...] = ()
    kl_divergence: float | None = None
    lora_setting: str = ""


@with_options
def add_tokens(
    model: ModelSource,
    tokenizer: TokenizerSource | None,
    tokens: str | Sequence[str],
    *,
    role: str | Sequence[str] | None = None,
    like: str | Sequence[str] | None = None,
    reinit: bool = False,
    output: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    verify: bool = False,
    **options: Unpack[CheckpointOptions],
) -> AddedTokens:
    """Add special tokens, with rows that leave the model's predictions as they were. On failure nothing changes.

    A loaded model and tokenizer are changed in place. With `output`, a copy of a folder or a hub model is written.

    Args:
        model: A loaded transformers model; or with `output`, a path or a hub id.
        tokenizer: The loaded tokenizer; or with `output`, None for the model's own, or another one's name.
        tokens: The text of each new token.
        role: Roles for the first tokens, in order: "pad", "bos", "eos", "unk", "cls", "sep" or "mask".
        like: A text whose tokens start the new input row: one for all, or one for each. By default a row starts at the
            mean of all rows.
        reinit: Also restart tokens that exist, if their rows are untrained. With no tokens, those of the chat template.
        output: The folder to write.
        overwrite: Replace `output` if it exists, with all that is in it.
        verify: Load the model and its copy, and measure how far their predictions differ. Needs `output`.
    """
    require_among(options, CheckpointOptions)
    chat_template = options.get("chat_template")
    wanted = [[] if each is None else [each] if isinstance(each, str) else list(each) for each in (tokens, role, like)]
    if output is None:
        if not hasattr(model, "state_dict") or not hasattr(tokenizer, "add_special_tokens") or verify or chat_template:
            raise PadwiseError(
                "Without output=, add_tokens changes a loaded model and a loaded tokenizer, and takes neither verify "
                "nor chat_template. Load them, or name the folder to write."
            )
        from padwise.editing.in_memory import add_in_memory

        source = read_checkpoint(model, tokenizer=tokenizer)
        result = _result(source, plan := plan_tokens(source, *wanted, reinit=reinit))
        add_in_memory(source, plan)
        return result

    if verify:
        require_torch()
        from padwise.editing.verification import verify_copy
    require_files(model, tokenizer)
    source = read_available(model, tokenizer=tokenizer, **options)
    require_whole(source)
    if source.gguf:
        raise CannotEdit(
            f"{source.name}: a GGUF file's rows cannot grow. Add the tokens to the original, and convert it."
        )
    target = Path(output).expanduser()
    check_folder_target(target, overwrite=overwrite, inputs=inputs_of(source, chat_template))
    source = source.with_weights()
    if verify and source.embeddings is None:
        raise CannotEdit(f"{source.name}: has no safetensors, so there is no model to verify. Leave out --verify.")
    result = _result(source, plan := plan_tokens(source, *wanted, reinit=reinit))
    with (
        tempfile.TemporaryDirectory(prefix="padwise-") as scratch,
        atomic_folder(target, overwrite=overwrite) as folder,
    ):
        draft = add_in_folder(FolderDraft.of(source, Path(scratch)), plan)
        draft.write(folder)
        written = read_available(folder, trust_remote_code=source.trust_remote_code)
        _require_as_planned(source, written, plan)
        divergence = verify_copy(source, written, draft.fresh_ids) if verify else None
    return replace(result, changes=draft.changes, kl_divergence=divergence)


def _result(source: Checkpoint, plan: TokenPlan) -> AddedTokens:
    ids, embeddings = list(plan.ids.values()), source.embeddings
    before = len(embeddings.input) if embeddings else build_spec(source).embedding_rows
    rows = before and max(before, max(ids) + 1)
    indices = token_indices_setting(source, ids)
    return AddedTokens(plan.ids, before, rows, indices, lora_setting=lora_setting(source, ids))


def _require_as_planned(source: Checkpoint, written: Checkpoint, plan: TokenPlan) -> None:
    written.require_readable()
    if written.require_backend().get_vocab() != {**source.require_backend().get_vocab(), **plan.new}:
        raise CannotEdit(
            f"{source.name}: with the new tokens, transformers numbers its vocabulary differently. "
            "Load and save the tokenizer once, and try again."
        )
