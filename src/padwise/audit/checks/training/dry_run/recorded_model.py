"""Read a recorded model as the script had it, with its tokenizer, and with what was seen of a class of its own."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from padwise.audit.measure.reference.reference import Reference
from padwise.audit.recorder.notes import TIKTOKEN
from padwise.batch_keys import IGNORE_INDEX
from padwise.checkpoint.architecture import Architecture, ModelKind
from padwise.checkpoint.files import CONFIG, TOKENIZER_CONFIG, TOKENIZER_JSON
from padwise.checkpoint.heads import Head
from padwise.checkpoint.reading import read_checkpoint
from padwise.checkpoint.spec import build_spec
from padwise.checkpoint.tiktoken import from_tiktoken
from padwise.options import ModelOptions

_NO_TOKENIZER = "the script loaded no tokenizer that padwise knows"


def reference_for(
    folder: Path, record: Mapping[str, Any], batches: Sequence[Mapping[str, Any]], options: ModelOptions
) -> Reference:
    if record["is_plain"]:
        _name_pad(folder / CONFIG, batches)
    tokenizer = options.get("tokenizer") or _own_tokenizer(folder, record["origin"])
    checkpoint = read_checkpoint(folder, tokenizer=tokenizer, chat_template=options.get("chat_template"))
    if checkpoint.tokenizer is None and tokenizer is None:
        checkpoint = replace(checkpoint, tokenizer_problem=_NO_TOKENIZER)
    spec = build_spec(checkpoint)
    if not record["execution"].get("has_known_class", True):
        seen = [batch["seen"] for batch in batches]
        spec = replace(spec, architecture=_as_seen(spec.architecture, record, seen, has_cls=spec.cls is not None))
    if record["is_plain"]:  # whose context is not its tokenizer's, and which has no config to say where it stops
        spec = replace(spec, context_length=None, sources={**spec.sources, "stop_ids": ()})
    reference = Reference(checkpoint, spec)
    if record["is_plain"]:  # so any special token that it is trained to end with is taken to stop it
        labels = (row for batch in batches for row in batch.get("shift_labels", ()))
        lasts = {next((each for each in reversed(row) if each != IGNORE_INDEX), None) for row in labels}
        roles = reference.roles
        reference.roles = replace(
            roles, ends=roles.ends | (roles.special - roles.openers - roles.pads).intersection(lasts)
        )
    return reference


def _own_tokenizer(folder: Path, origin: str) -> Path | str | None:
    """Name the script's tokenizer, as it had it and not as this transformers would rebuild it. None is the folder's."""
    if (folder / TIKTOKEN).exists():
        table = json.loads((folder / TIKTOKEN).read_bytes())
        ranks = {token.encode("latin-1"): rank for token, rank in table["ranks"].items()}
        from_tiktoken(ranks, table["pattern"], table["special"]).save(str(folder / TOKENIZER_JSON))
    if not (folder / TOKENIZER_CONFIG).exists():
        files = (folder / TOKENIZER_JSON, folder / "tokenizer.model")
        return next(filter(Path.exists, files), origin or None)
    if (folder / TOKENIZER_JSON).exists():
        settings = json.loads((folder / TOKENIZER_CONFIG).read_bytes())
        settings = {key: value for key, value in settings.items() if key != "auto_map"}
        (folder / TOKENIZER_CONFIG).write_text(json.dumps(settings | {"tokenizer_class": "TokenizersBackend"}), "utf-8")
    return None


def _name_pad(path: Path, batches: Sequence[Mapping[str, Any]]) -> None:
    """Where the embedding has no `padding_idx`, take an id for the pad that stands only in runs at the rows' ends."""
    config, arrays = json.loads(path.read_bytes()), [np.array(batch["input_ids"]) for batch in batches]
    for step in (-1, 1) if config["pad_token_id"] is None else ():
        rows = [row[::step] for ids in arrays for row in ids if ids.shape[1] > 2]
        for candidate in {int(row[0]) for row in rows if row[0] == row[1]}:
            if all((np.diff(row == candidate, prepend=True).sum() <= 1) for row in rows):
                path.write_text(json.dumps(config | {"pad_token_id": candidate}), "utf-8")
                return


def _as_seen(
    read: Architecture, record: Mapping[str, Any], seen: Sequence[Mapping[str, Any]], *, has_cls: bool
) -> Architecture:
    """Describe a model by what it was seen to do. What else its class's name suggests is dropped."""
    objective = next((each["objective"] for each in seen if "objective" in each), None)
    has_logits = objective is not None or any(each.get("has_logits") for each in seen)
    if not record["is_plain"] and objective is None:
        return replace(read, has_own_attention=True, pools_by_pad=False, pools_first_token=False)
    kind: ModelKind = "encoder" if objective == "mlm" or (objective is None and has_cls) else "decoder"
    language_head = Head.LANGUAGE_MODEL if kind == "decoder" else Head.MASKED_LANGUAGE_MODEL
    return replace(
        read,
        name=record["kind"],
        kind=kind,
        generates=has_logits and kind == "decoder",
        head=language_head if has_logits else Head.OTHER,
        has_own_attention=True,
    )
