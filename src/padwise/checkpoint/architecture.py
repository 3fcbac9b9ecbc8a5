"""How a model treats positions and padding, read from its config and the source of its class.

The source is parsed and never imported, so this needs neither torch nor a list of model names.
"""

import ast
import inspect
import re
import sys
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from padwise.checkpoint.checkpoint import Checkpoint
from padwise.checkpoint.heads import Head, class_name, head_named_by, read_head
from padwise.checkpoint.settings import config_setting, ids_in

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel


Kind = Literal["decoder", "encoder", "encoder-decoder"]

_RELATIVE_POSITIONS = re.compile("rotary|alibi", re.IGNORECASE)
_MASK_BY_POSITION = re.compile(
    r'(create_\w*mask|mask_function)\([^()]*position_ids=|mask_kwargs = \{[^}]*"position_ids"'
)


@dataclass(frozen=True)
class Architecture:
    name: str | None  # the model's class
    kind: Kind
    generates: bool
    takes_positions: bool  # `forward` has a `position_ids` argument
    positions_follow_pad: bool  # positions start at the pad id + 1, as in RoBERTa
    pools_first_token: bool  # a classification head would read column 0
    pools_by_pad: bool  # its classification head finds the last token by the pad id
    pools_last_column: bool  # a classification head would read the last column, pad or not
    can_pad_left: bool
    counts_columns: bool  # given no positions, it takes each token's column for its absolute position
    has_absolute_positions: bool
    separates_by_position: bool  # with no mask and no cache, transformers keeps its packed sequences apart
    config_pad_id: int | None
    head: Head
    shifts_labels: bool = True  # a causal head holds each output against the next label, and not against its own
    has_own_attention: bool = False  # which bypasses transformers' attention interface

    @property
    def cannot_restart_positions(self) -> bool:
        return self.has_absolute_positions and not self.takes_positions

    @property
    def may_unpad(self) -> bool:
        """Whether its files give `unpad` no reason to refuse it."""
        return self.kind != "encoder-decoder" and not self.cannot_restart_positions and not self.has_own_attention


def read_architecture(checkpoint: Checkpoint) -> Architecture:
    def setting(key: str) -> Any:
        found = config_setting(checkpoint, key)
        return found and found.value

    model, name, head = checkpoint.core_model, class_name(checkpoint), read_head(checkpoint)
    source = modeling_source(checkpoint.config)
    if name.endswith("EncoderModel"):
        kind: Kind = "encoder"
    elif setting("is_encoder_decoder"):
        kind = "encoder-decoder"
    else:
        family = [name, *_classes_and_positions(source)]
        kind = "decoder" if setting("is_decoder") or _is_decoder(family, "cls" in checkpoint.role_texts) else "encoder"

    takes_positions = kind != "encoder-decoder" and _takes_positions(model, name, source)
    # With no position table, a model that takes no positions has relative ones or none, and left padding is harmless.
    has_position_table = (setting("max_position_embeddings") or 0) > 0
    is_relative = _RELATIVE_POSITIONS.search(source) or setting("position_biased_input") is False
    is_absolute = bool(source) and has_position_table and not is_relative
    follows_pad = "def create_position_ids_from_input_ids" in source
    follows_mask = "cumsum(attention_mask" in source and "position_ids = torch.arange" not in source
    return Architecture(
        name=name or None,
        kind=kind,
        generates=kind != "encoder" and not head.classifies and head is not Head.FEATURE_EXTRACTOR,
        takes_positions=takes_positions,
        positions_follow_pad=follows_pad,
        pools_first_token=setting("summary_type") == "first"
        or (kind == "encoder" and setting("classifier_pooling") != "mean"),
        pools_last_column=setting("summary_type") == "last",
        pools_by_pad=kind == "decoder" and head is Head.SEQUENCE_CLASSIFIER,
        can_pad_left=takes_positions or not has_position_table,
        counts_columns=is_absolute and not follows_pad and not follows_mask,
        has_absolute_positions=is_absolute,
        separates_by_position=bool(_MASK_BY_POSITION.search(source)) and "nn.Conv1d" not in source,
        config_pad_id=next(iter(ids_in(config_setting(checkpoint, "pad_token_id"))), None),
        head=head,
        has_own_attention=bool(re.search(r"class \w+Attention\(", source)) and "ALL_ATTENTION_FUNCTIONS" not in source,
        shifts_labels=name not in _classes_with_unshifted_loss(source),
    )


def rope_limit(config: "PreTrainedConfig | None") -> int | None:
    """The length past which LongRoPE or dynamic scaling moves every position in a batch. None if it has neither."""
    text = config.get_text_config() if config else None
    rope = getattr(text, "rope_parameters", None) or {}
    for each in (rope, *(of_layers for of_layers in rope.values() if isinstance(of_layers, dict))):
        if each.get("rope_type") in ("longrope", "dynamic"):
            original = each.get("original_max_position_embeddings") if each["rope_type"] == "longrope" else None
            return original or getattr(text, "max_position_embeddings", None)
    return None


def _is_decoder(family: list[str], has_cls: bool) -> bool:
    """By the heads that the model's family has. Encoders have a causal one too, which only `is_decoder` switches on."""
    heads = set(map(head_named_by, family))
    return Head.MASKED_LANGUAGE_MODEL not in heads and (Head.LANGUAGE_MODEL in heads or not has_cls)


def modeling_source(config: "PreTrainedConfig") -> str:
    """The text of modeling_x.py, which stands beside configuration_x.py; empty if there is none."""
    if config is None:
        return ""
    path = Path(sys.modules[type(config).__module__].__file__ or "")
    modeling = path.with_name(path.name.replace("configuration_", "modeling_"))
    return modeling.read_text(encoding="utf-8") if modeling != path and modeling.is_file() else ""


def _takes_positions(model: "PreTrainedModel", name: str, source: str) -> bool:
    takes = _classes_and_positions(source)
    if name in takes:
        return takes[name]
    if model is not None and "position_ids" in inspect.signature(model.forward).parameters:
        return True
    # For a class that cannot be seen, assume so: an unknown argument fails loudly, and a missing one does not.
    return any(found for each, found in takes.items() if each.endswith("Model")) if takes else model is None


@lru_cache(maxsize=16)
def _classes_and_positions(source: str) -> dict[str, bool]:
    """For each class with a `forward`, whether it takes `position_ids`."""
    return {
        node.name: any(argument.arg == "position_ids" for argument in (*method.args.args, *method.args.kwonlyargs))
        for node in ast.parse(source).body
        if isinstance(node, ast.ClassDef)
        for method in node.body
        if isinstance(method, ast.FunctionDef) and method.name == "forward"
    }


@lru_cache(maxsize=16)
def _classes_with_unshifted_loss(source: str) -> frozenset[str]:
    """Those that give the labels to a cross entropy of their own as they come."""
    classes = (
        text for text in source.split("\nclass ")[1:] if re.search(r"loss_fct\(.*, labels\.(view|reshape)", text)
    )
    return frozenset(text.partition("(")[0] for text in classes if not re.search(r"labels\[[^]]*1 ?:", text))
