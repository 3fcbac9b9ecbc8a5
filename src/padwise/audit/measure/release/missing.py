"""Find the base's tensors that transformers will not load from a model's files, though the model needs them."""

import copy
import re
from collections import Counter

from padwise.audit.measure.release.tensors import INDEX, tensors_of
from padwise.audit.measure.release.weights import WeightChanges
from padwise.checkpoint.checkpoint import Checkpoint
from padwise.checkpoint.loading import quiet_transformers
from padwise.checkpoint.settings import config_setting
from padwise.checkpoint.weights.embeddings import is_head, is_input, module_of

_FROM_ITS_LAYER = re.compile(r"[^.]+\.\d+\..*")  # how a name begins depends on the model's class and on its version
# What torch.compile, DistributedDataParallel, FSDP, PEFT and TRL put into the names of a model that they wrap.
_WRAPPERS = frozenset(
    (
        *("_orig_mod", "module", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"),
        *("base_model", "base_layer", "modules_to_save", "original_module", "pretrained_model"),
    )
)


def lost_from_layers(model: Checkpoint, base: Checkpoint, weights: WeightChanges) -> list[str]:
    """Return the base's tensors that the model's files lack, in a layer that transformers would start anew.

    The model's class says which it needs. Where the class has other names, as it has for fused experts, or cannot be
    built, a tensor is lost if other layers have kept theirs.
    """
    # A quantiser stores a module's weight under names of its own, such as qweight.
    replaced = {_in_layer(each.name).rpartition(".")[0] for each in weights.having("new")}
    missing = (each.name for each in weights.having("missing") if _in_layer(each.name))
    names = [name for name in missing if _in_layer(name).rpartition(".")[0] not in replaced]
    if not names or isinstance(tables := tensors_of(model), str):
        return []
    stored, needed = (Counter(map(_in_layer, each)) for each in ([t.name for t in tables], _parameter_shapes(model)))
    stored_kinds, needed_kinds = ({INDEX.sub("*", name) for name in each} for each in (stored, needed))
    layers = config_setting(model, "num_hidden_layers")
    layer_count = layers.value if layers and _sizes(model) == _sizes(base) else 0

    def is_lost(name: str) -> bool:
        if (kind := INDEX.sub("*", name)) in needed_kinds:
            return needed[name] > stored[name]
        # Layers past the config's count, such as those that predict several tokens, are never loaded.
        return kind in stored_kinds and not stored[name] and int(INDEX.findall(name)[0]) < layer_count

    return [name for name in names if is_lost(_in_layer(name))]


def lost_outside_layers(model: Checkpoint, base: Checkpoint, weights: WeightChanges) -> list[str]:
    """Return the other tensors that the model's class needs, and that its files no longer hold.

    A pooler may be left out. The embeddings go by several names, and an output head is lost if it is no longer tied.
    """
    ties = [getattr(each.config, "tie_word_embeddings", None) for each in (base, model)]
    has_no_input = model.embeddings is None and base.embeddings is not None and ties[1] is False
    missing = {
        name
        for name in (each.name for each in weights.having("missing"))
        if not (_in_layer(name) or "pooler" in name or is_head(module_of(name)))
        if has_no_input or not is_input(module_of(name))
    }
    has_no_head = ties == [True, False] and model.embeddings is not None and not model.embeddings.heads
    return [
        name
        for name in (_parameter_shapes(model) if missing or has_no_head else ())
        if name in missing or (has_no_head and not _in_layer(name) and is_head(module_of(name)) and "bias" not in name)
    ]


def under_wrapper_names(model: Checkpoint, base: Checkpoint) -> list[str]:
    """Return the stored tensors whose names hold a wrapper's, as the base's do not. transformers loads none of them."""
    after, before = tensors_of(model), tensors_of(base)
    if model.model is not None or model.is_own_code or isinstance(after, str) or isinstance(before, str):
        return []
    wrappers = _WRAPPERS - {part for table in before for part in table.name.split(".")}
    return [table.name for table in after if not wrappers.isdisjoint(table.name.split("."))]


def misshapen(model: Checkpoint, weights: WeightChanges) -> list[str]:
    """Return the tensors that are now empty, or that had the shape which the model's class needs and have lost it."""
    # `weights-do-not-fit` judges the number of embedding rows.
    reshaped = [each for each in weights.having("reshaped") if each.distance is None or _in_layer(each.name)]
    needed = _parameter_shapes(model) if reshaped else {}
    return [
        each.name
        for each in reshaped
        if str(each.model).endswith(" [0]") or (each.name in needed and str(each.base).endswith(str(needed[each.name])))
    ]


def _in_layer(name: str) -> str:
    """Return a name from its list of layers on, such as "layers.3.mlp.up.weight", or "" if it is in no layer."""
    found = _FROM_ITS_LAYER.search(name)
    return found[0] if found else ""


def _sizes(checkpoint: Checkpoint) -> dict[str, object]:
    """Return the config's counts of layers, heads and experts."""
    settings = checkpoint.config.get_text_config().to_dict() if checkpoint.config else {}
    return {key: value for key, value in settings.items() if re.match("num?_|n_", key)}


def _parameter_shapes(checkpoint: Checkpoint) -> dict[str, list[int]]:
    """Return the shape of each parameter of the config's class, by name. There are none if it cannot be built."""
    config = checkpoint.config
    if config is None or not config.architectures or checkpoint.is_own_code or hasattr(config, "quantization_config"):
        return {}
    try:
        import torch
        import transformers

        with torch.device("meta"), quiet_transformers():
            model = getattr(transformers, config.architectures[0])(copy.deepcopy(config))
    except Exception:  # no torch, no such class, or whatever the model's code raises
        return {}
    return {name: list(parameter.shape) for name, parameter in model.named_parameters()}
