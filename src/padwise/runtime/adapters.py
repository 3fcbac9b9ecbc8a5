"""Load a PEFT adapter into its base model."""

import copy
import warnings
from typing import TYPE_CHECKING, Any

from padwise.checkpoint.checkpoint import Checkpoint
from padwise.checkpoint.weights.adapter import Adapter
from padwise.checkpoint.weights.embeddings import module_of
from padwise.errors import ModelError, first_line, missing_extra, raise_if_out_of_memory

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def head_options(adapter: Adapter) -> dict[str, int]:
    """Return the options that size a classifier's head, which only the adapter's weights give."""
    tables = [each for each in adapter.tables if module_of(each.name) in ("classifier", "score", "out_proj")]
    # A matrix of one row is read as a vector.
    sizes = [1 if each.name.endswith("weight") and len(each.shape) == 1 else len(each) for each in tables]
    return {"num_labels": sizes[-1], "ignore_mismatched_sizes": True} if sizes else {}


def attached(model: "PreTrainedModel", adapter: Adapter) -> Any:
    """Return PEFT's wrapper around the model, with the adapter loaded."""
    try:
        import peft
    except ImportError as error:
        raise missing_extra("all", "Running an adapter") from error
    if (saved := adapter.saved_input) and len(saved) != model.get_input_embeddings().num_embeddings:
        model.resize_token_embeddings(len(saved), mean_resizing=False)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "Found missing adapter keys")
            return peft.PeftModel.from_pretrained(model, adapter.files.folder)
    except Exception as error:  # PEFT's, on weights that do not fit
        raise _cannot_merge(adapter, error) from error


def merged(wrapped: Any, adapter: Adapter) -> "PreTrainedModel":
    if adapter.tables_with_lora:
        _untie(wrapped.get_base_model())
    try:
        model: PreTrainedModel = wrapped.merge_and_unload()
    except Exception as error:  # PEFT's, on a method that cannot be merged
        raise _cannot_merge(adapter, error) from error
    return model


def _untie(model: "PreTrainedModel") -> None:
    """Give the head its own matrix. PEFT merges in place, so a LoRA on one of two tied tables would change both."""
    head, table = (
        getattr(each, "base_layer", each) for each in (model.get_output_embeddings(), model.get_input_embeddings())
    )
    if head is not None and getattr(head, "weight", None) is getattr(table, "weight", False):
        head.weight = copy.deepcopy(head.weight)
        model.config.tie_word_embeddings = False


def require_no_steering(checkpoint: Checkpoint) -> None:
    """Refuse an adapter that PEFT's wrapper steers, since an engine runs only the model inside that wrapper."""
    for name, config in getattr(checkpoint.model, "peft_config", {}).items():
        if getattr(config, "alora_invocation_tokens", None) or config.peft_type in ("XLORA", "POLY"):
            raise ModelError(
                f"{checkpoint.name}: PEFT decides at each call how its adapter {name!r} applies, and padwise does not. "
                "Run it with PEFT, or give an adapter that can be merged."
            )


def _cannot_merge(adapter: Adapter, error: Exception) -> ModelError:
    raise_if_out_of_memory(error)
    problem = f"cannot be merged into its base ({first_line(error)})"
    return ModelError(f"{adapter.files.name}: {problem}. Load it yourself, and pass the model.")
