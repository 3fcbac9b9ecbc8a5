"""Find the tensors that have a row for each token."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from padwise.checkpoint.weights.tensors import Table

_INPUTS = ("shared", "embed_tokens", "word_embeddings", "wte", "embed_in", "tok_embeddings", "token_embd", "embeddings")
_HEADS = (
    *("lm_head", "embed_out", "decoder", "vocab_projector", "predictions", "generator_lm_head"),
    *("output", "output_layer", "output_projection", "head"),
)
_WRAPPERS = re.compile(r"\.(base_layer|token_adapter|modules_to_save(\.default)?)(?=\.)")  # PEFT's
IN_A_LAYER = re.compile(r"\.\d+\.")


@dataclass(frozen=True)
class Embeddings:
    inputs: tuple[Table, ...]  # an encoder-decoder may store one table under several names
    heads: tuple[Table, ...]  # none where a tied head is not stored
    biases: tuple[Table, ...]
    unrecognised: tuple[Table, ...]  # as many rows as there are tokens, under a name that says nothing
    quantised: tuple[Table, ...]

    @property
    def input(self) -> Table:
        return self.inputs[0]

    @property
    def tables(self) -> tuple[Table, ...]:
        """The tensors that get a new row for each new token."""
        return (*self.inputs, *self.heads, *self.biases)

    @property
    def own_head(self) -> Table | None:
        """The output head, if it is stored and is no copy of the input."""
        return next((head for head in self.heads if not are_equal(head, self.input)), None)


def plain_name(name: str) -> str:
    """Return a tensor's name as it was before PEFT wrapped its module."""
    return _WRAPPERS.sub("", name)


def module_of(name: str) -> str:
    """Return the last part of a tensor's module: `embed_tokens` for `model.embed_tokens.weight`."""
    return plain_name(name).rpartition(".")[0].rpartition(".")[2]


def is_input(module: str) -> bool:
    return module in _INPUTS


def is_head(module: str) -> bool:
    return module in _HEADS


def find_embeddings(tables: Iterable[Table]) -> Embeddings | None:
    outside = [table for table in tables if not IN_A_LAYER.search(table.name)]
    named = [table for table in outside if is_input(module_of(table.name)) and len(table.shape) == 2]
    if not named:
        return None
    first = min(named, key=lambda table: (not table.name.endswith("weight"), _INPUTS.index(module_of(table.name))))
    inputs = [first]
    quantised = [first] if first.read is None else []
    heads, biases, unrecognised = list[Table](), list[Table](), list[Table]()
    for table in outside:
        module, leaf = module_of(table.name), table.name.rpartition(".")[2]
        is_known = is_input(module) or is_head(module) or leaf == "final_logits_bias"
        if table is first:
            continue
        if is_known and re.search("qweight|scale|absmax|packed|SCB", leaf):
            quantised.append(table)
        elif len(table) == len(first):
            kind = biases if len(table.shape) == 1 else inputs if is_input(module) else heads
            (unrecognised if not is_known else kind if table.read else quantised).append(table)
    return Embeddings(tuple(inputs), tuple(heads), tuple(biases), tuple(unrecognised), tuple(quantised))


def are_equal(first: Table, second: Table) -> bool:
    return first.shape == second.shape and all(
        (block == second[start : start + len(block)]).all() for start, block in first.blocks()
    )
