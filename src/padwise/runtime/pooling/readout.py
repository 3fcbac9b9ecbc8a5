"""Run a model on a batch, and make each row's result of its own outputs alone."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from padwise.errors import ModelError, first_line
from padwise.runtime.pooling.activations import Floats
from padwise.runtime.pooling.steps import LAYERS, NEXT_TOKEN, FeatureStep

OutputPath = tuple[str | int, ...]  # keys and indexes into a model's output, such as ("hidden_states", -2)


@dataclass(frozen=True)
class Readout:
    name: str  # the model's
    path: OutputPath
    feature: str  # the name by which the steps know that output
    steps: tuple[FeatureStep, ...]
    result: str  # the feature to give
    prompt_length: int = 0

    def __call__(self, model: PreTrainedModel, batch: Mapping[str, Tensor], *, keeps_bits: bool) -> list[Floats]:
        """`keeps_bits` pools each row by itself on the host, so that its rounding does not depend on the batch."""
        mask = batch["attention_mask"]
        if self.feature == NEXT_TOKEN:
            return [self._finish({NEXT_TOKEN: row}) for row in _as_numpy(_last_logits(model, batch))]
        output = model(**batch, **({"output_hidden_states": True} if "hidden_states" in self.path else {}))
        picked = self._picked(output)
        if not keeps_bits and picked.ndim == 3 and self._needs_only_pooled() and (pool := self.steps[0].on_device):
            rest, vectors = replace(self, steps=self.steps[1:]), _as_numpy(pool(picked, mask, self.prompt_length))
            return [rest._finish({self.steps[0].writes: each}) for each in vectors]
        is_real, values = mask.bool().cpu().numpy(), _as_numpy(picked)
        rows = [
            {self.feature: row[real] if row.ndim == 2 else row.copy()}
            for row, real in zip(values, is_real, strict=True)
        ]
        if output.get("hidden_states") and any(step.reads == LAYERS for step in self.steps):
            layers = _as_numpy(torch.stack(output["hidden_states"], 1))
            for features, row, real in zip(rows, layers, is_real, strict=True):
                features[LAYERS] = row[:, real]
        return list(map(self._finish, rows))

    def _needs_only_pooled(self) -> bool:
        """Say whether nothing but the first step reads the tokens' states."""
        read = [*(step.reads for step in self.steps), self.result]
        return len(read) > 1 and read[0] == self.feature and {self.feature, LAYERS}.isdisjoint(read[1:])

    def _picked(self, output: Any) -> Tensor:
        try:
            for key in self.path:
                output = output[key]
        except (LookupError, TypeError):
            output = None
        if not isinstance(output, Tensor):
            raise ModelError(
                f"{self.name}: gives no {'.'.join(map(str, self.path))}, which its sentence-transformers files read. "
                "Load it with the head that it was saved with."
            )
        return output

    def _finish(self, features: dict[str, Floats]) -> Floats:
        with np.errstate(all="ignore"):  # a result that is not a number fails its own row, later
            for step in self.steps:
                if step.reads not in features:
                    if step.reads == LAYERS or step.name == "Normalize":  # sentence-transformers passes over these
                        continue
                    raise self._misfit(f"nothing before its {step.name} module gives {step.reads}")
                try:
                    features[step.writes] = step.apply(features[step.reads], self.prompt_length)
                except (ValueError, IndexError) as error:
                    raise self._misfit(f"its {step.name} module fails ({first_line(error)})") from error
        if self.result not in features:
            raise self._misfit(f"none of its modules gives {self.result}")
        return features[self.result].astype(np.float32, copy=False)

    def _misfit(self, cause: str) -> ModelError:
        return ModelError(f"{self.name}: {cause}. Check its modules.json, or save the model again.")


def _last_logits(model: PreTrainedModel, batch: Mapping[str, Tensor]) -> Tensor:
    """Return logits of [rows, 1, vocabulary]. The output head is handed each row's last token alone."""
    last = batch["attention_mask"].cumsum(1).argmax(1)
    rows = torch.arange(len(last), device=last.device)
    # Named columns keep a flat row's own hook from taking the head's input out of the batch's shape.
    columns = torch.arange(batch["attention_mask"].shape[1], device=last.device)
    options = (
        {"logits_to_keep": columns} if "logits_to_keep" in inspect.signature(type(model).forward).parameters else {}
    )
    with model.get_output_embeddings().register_forward_pre_hook(lambda _, given: given[0][rows, last, None]):
        logits: Tensor = model(**batch, **options, use_cache=False).logits
    return logits


def _as_numpy(values: Tensor) -> Floats:
    return values.float().cpu().numpy()
