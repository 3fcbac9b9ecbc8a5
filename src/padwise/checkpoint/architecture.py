"""How a model treats positions and padding.

Its conventions are those that the caller declared, or else those that a loaded model shows. What remains comes from the
config and the source of the model's class, which is parsed and never imported. With no source, it is unknown.
"""

import ast
import inspect
import re
import sys
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from padwise.checkpoint.checkpoint import Checkpoint
from padwise.checkpoint.conventions import Conventions, first_known
from padwise.checkpoint.heads import Head, class_name, head_named_by, read_head
from padwise.checkpoint.settings import LOADED_MODEL, Setting, config_setting, config_value, ids_in

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel


ModelKind = Literal["decoder", "encoder", "encoder-decoder"]

_RELATIVE_POSITIONS = re.compile("rotary|alibi", re.IGNORECASE)
_FOLLOWS_PAD = "def create_position_ids_from_input_ids"
_FIXED_OFFSET = re.compile(r"arange\(config.max_position_embeddings\).expand\(\(1, -1\)\) \+ (\d+)")
_MASK_BY_POSITION = re.compile(
    r'(create_\w*mask|mask_function)\([^()]*position_ids=|mask_kwargs = \{[^}]*"position_ids"'
)


@dataclass(frozen=True)
class Architecture:
    name: str | None  # the model's class
    kind: ModelKind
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
    position_offset: Setting | None  # None if nothing says how the model counts positions
    has_own_attention: bool = False  # which bypasses transformers' attention interface

    @property
    def cannot_restart_positions(self) -> bool:
        return self.has_absolute_positions and not self.takes_positions

    @property
    def is_causal_lm(self) -> bool:
        return self.kind == "decoder" and self.generates

    @property
    def may_unpad(self) -> bool:
        """Whether its files give `unpad` no reason to refuse it."""
        return not self.has_own_attention and (self.kind == "encoder-decoder" or not self.cannot_restart_positions)

    @property
    def may_pack(self) -> bool:
        """Whether `unpad` may keep the sequences of one row apart."""
        return self.may_unpad and self.kind != "encoder-decoder"


def read_architecture(checkpoint: Checkpoint) -> Architecture:
    setting = partial(config_value, checkpoint)
    model, name, head = checkpoint.core_model, class_name(checkpoint), read_head(checkpoint)
    source = modeling_source(checkpoint.config)
    if name.endswith("EncoderModel"):
        kind: ModelKind = "encoder"
    elif setting("is_encoder_decoder"):
        kind = "encoder-decoder"
    else:
        family = [name, *_classes_and_positions(source)]
        kind = "decoder" if setting("is_decoder") or _is_decoder(family, "cls" in checkpoint.role_texts) else "encoder"

    measured = Conventions()
    if model is not None and kind != "encoder-decoder":
        from padwise.checkpoint.loaded.conventions import measure_positions

        measured = measure_positions(model)
    pad_id = next(iter(ids_in(pad := config_setting(checkpoint, "pad_token_id"))), None)
    read = _positions_in_source(checkpoint, name, kind, pad_id)
    known = first_known(checkpoint.declared, measured, read)
    offset, is_absolute = known.position_offset, known.has_absolute_positions
    takes_positions = bool(known.takes_positions)
    if checkpoint.declared.position_offset is not None:
        offset_source = "the declared conventions"
    elif measured.position_offset is not None:
        offset_source = LOADED_MODEL
    elif offset and pad and _FOLLOWS_PAD in source:
        offset_source = pad.source
    else:
        offset_source = f"class default ({name or 'PreTrainedModel'})"
    starts_after_pad = pad_id is not None and measured.position_offset == pad_id + 1
    follows_pad = _FOLLOWS_PAD in source or (starts_after_pad and measured.counts_columns is False)
    # With no position table, a model that takes no positions has relative ones or none, and left padding is harmless.
    has_position_table = is_absolute or (setting("max_position_embeddings") or 0) > 0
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
        counts_columns=bool(is_absolute) and known.counts_columns is not False,
        has_absolute_positions=bool(is_absolute),
        separates_by_position=bool(_MASK_BY_POSITION.search(source)) and "nn.Conv1d" not in source,
        config_pad_id=pad_id,
        head=head,
        has_own_attention=bool(re.search(r"class \w+Attention\(", source)) and "ALL_ATTENTION_FUNCTIONS" not in source,
        position_offset=None if offset is None and is_absolute is None else Setting(offset or 0, offset_source),
    )


def shifts_labels(checkpoint: Checkpoint) -> bool | None:
    """Return whether a causal head holds each output against the next label, or None if that is unknown."""
    if checkpoint.declared.shifts_labels is not None:
        return checkpoint.declared.shifts_labels
    if checkpoint.model is not None:
        from padwise.checkpoint.loaded.conventions import measure_label_shift

        if (measured := measure_label_shift(checkpoint.core_model)) is not None:
            return measured
    source = modeling_source(checkpoint.config)
    return class_name(checkpoint) not in _classes_with_unshifted_loss(source) if source else None


def _positions_in_source(checkpoint: Checkpoint, name: str, kind: ModelKind, pad_id: int | None) -> Conventions:
    source = modeling_source(checkpoint.config)
    takes_positions = kind != "encoder-decoder" and _takes_positions(checkpoint.core_model, name, source)
    if not source:
        return Conventions(takes_positions=takes_positions)
    has_table = (config_value(checkpoint, "max_position_embeddings") or 0) > 0
    is_relative = bool(_RELATIVE_POSITIONS.search(source)) or config_value(checkpoint, "position_biased_input") is False
    follows_mask = "cumsum(attention_mask" in source and "position_ids = torch.arange" not in source
    if _FOLLOWS_PAD in source and pad_id is not None:
        offset = max(pad_id + 1, 0)
    else:
        offset = int(fixed[1]) if (fixed := _FIXED_OFFSET.search(source)) else 0
    return Conventions(
        takes_positions=takes_positions,
        has_absolute_positions=has_table and not is_relative,
        position_offset=offset if takes_positions else 0,
        counts_columns=_FOLLOWS_PAD not in source and not follows_mask,
    )


def has_image_positions(config: "PreTrainedConfig | None") -> bool:
    """Tell whether the model has multimodal RoPE, under which it works out positions from each image's grid."""
    return config is not None and "def get_rope_index" in modeling_source(config)


def rope_limit(config: "PreTrainedConfig | None") -> int | None:
    """Return the length past which LongRoPE or dynamic scaling moves each position in a batch, or else None."""
    text = config.get_text_config() if config else None
    rope = getattr(text, "rope_parameters", None) or {}
    for each in (rope, *(of_layers for of_layers in rope.values() if isinstance(of_layers, dict))):
        if each.get("rope_type") in ("longrope", "dynamic"):
            original = each.get("original_max_position_embeddings") if each["rope_type"] == "longrope" else None
            return original or getattr(text, "max_position_embeddings", None)
    return None


def _is_decoder(family: list[str], has_cls: bool) -> bool:
    """Judge by the family's heads. Encoders have a causal one too, which only `is_decoder` switches on."""
    heads = set(map(head_named_by, family))
    return Head.MASKED_LANGUAGE_MODEL not in heads and (Head.LANGUAGE_MODEL in heads or not has_cls)


def modeling_source(config: "PreTrainedConfig") -> str:
    """Return the modeling_x.py beside the configuration_x.py of the config's class or a parent, or else no text."""
    for each in type(config).__mro__:
        path = Path(getattr(sys.modules.get(each.__module__), "__file__", None) or "unsaved")
        modeling = path.with_name(path.name.replace("configuration_", "modeling_"))
        if modeling != path and modeling.is_file() and each.__module__ != "transformers.configuration_utils":
            return modeling.read_text(encoding="utf-8")
    return ""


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
    """Map each class that has a `forward` to whether it takes `position_ids`."""
    return {
        node.name: any(argument.arg == "position_ids" for argument in (*method.args.args, *method.args.kwonlyargs))
        for node in ast.parse(source).body
        if isinstance(node, ast.ClassDef)
        for method in node.body
        if isinstance(method, ast.FunctionDef) and method.name == "forward"
    }


@lru_cache(maxsize=16)
def _classes_with_unshifted_loss(source: str) -> frozenset[str]:
    """Name the classes that pass their labels to a cross entropy without shifting them."""
    classes = (
        text for text in source.split("\nclass ")[1:] if re.search(r"loss_fct\(.*, labels\.(view|reshape)", text)
    )
    return frozenset(text.partition("(")[0] for text in classes if not re.search(r"labels\[[^]]*1 ?:", text))
