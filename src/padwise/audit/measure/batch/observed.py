"""What was seen of a batch while its model ran, beyond its arrays."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from padwise.batching.tolerance import tolerance_at
from padwise.records.unpacking import Flags


@dataclass(frozen=True)
class Generation:
    """The settings that `generate` really got, from its keywords and its configs."""

    stop_ids: Sequence[int | None]
    pad_id: int | None
    banned_ids: Sequence[int]
    max_length: int | None  # with the prompt and its pads
    max_new_tokens: int | None
    has_default_length: bool
    repetition_penalty: float | None
    stop_strings: str | Sequence[str] | None
    has_own_criteria: bool


@dataclass(frozen=True)
class Step:
    """What one step of decoding gives the last token of each row."""

    sees: Sequence[Sequence[bool]] | None = None  # each of the prompt's columns, if the mask can be read
    is_mask_short: bool = False  # it leaves the cached tokens out
    positions: Sequence[int] | None = None
    has_other_positions: bool = False  # which are not one number for each token


class Experiment(NamedTuple):
    """A call that was made again with some tokens' embeddings changed, and how far its results moved."""

    changed: Flags
    tokens: NDArray[np.float64] | None = None  # for each token, where the model has such results
    rows: NDArray[np.float64] | None = None
    all: NDArray[np.float64] | None = None  # for a model that returns only its loss


@dataclass(frozen=True)
class Reruns:
    experiments: Sequence[Experiment] = ()
    tolerance: float = 0.0
    problem: str = ""  # why there are none
    # A row whose result changed when it was run alone, and the columns that were removed from it for that.
    changed_alone: tuple[int, Sequence[bool]] | None = None

    @staticmethod
    def of(measured: Mapping[str, Any]) -> "Reruns":
        if problem := measured.get("problem"):
            return Reruns(problem=problem)
        if measured["noise"] > (tolerance := tolerance_at(measured["epsilon"])):
            return Reruns(problem="the model gives another result each time that it gets the same batch")
        arrays = ({key: np.array(values) for key, values in each.items()} for each in measured["experiments"])
        alone = measured.get("alone")
        changed = (
            (alone["row"], alone["removed"]) if alone and alone["distance"] > tolerance_at(alone["epsilon"]) else None
        )
        return Reruns([Experiment(**each) for each in arrays], tolerance, changed_alone=changed)


@dataclass(frozen=True)
class Observed:
    use: Literal["train", "generate", "run"] = "train"  # "run" is a forward pass whose gradient is never taken
    is_recorded: bool = False  # The batch was seen in a run, and was not only handed in.
    is_prompt: bool = False  # the script takes the next token's logits from each row
    is_beside_training: bool = False  # the script trains too, perhaps in a format of its own
    has_gradient: bool = True
    has_logits: bool = False
    has_other_ids: bool = False  # the model looks up a second array of tokens, which is not in the batch
    reads: Flags | None = None  # the tokens whose results go into the script's loss, or into what it pools
    pulls: Sequence[Sequence[float]] = ()  # for each row, a sketch of the gradient of its result
    reruns: Reruns | None = None
    generation: Generation | None = None
    steps: Sequence[Step] = ()  # the first two of decoding
    has_own_cache: bool = False  # a model of an unknown class goes on from these prompts one token at a time
    has_foreign_cache: bool = False  # `generate` got a cache that was filled from other prompts
    is_divided_by_width: bool = False  # the script's mean leaves the pads out of its sum, and not out of its count
    counts_pads_as_zero: bool = False  # the script's maximum over a row takes a masked pad's zeros
    leaves_torch: bool = False  # the hidden states of all columns become an array of NumPy's, or a list
    loses_start: bool = False  # the script cuts an encoder-decoder's answers at the width of their inputs
    is_sampled: bool | None = None  # its trainer has the model write what is trained. None if nothing says so
    weighted: Flags | None = None  # the tokens that the loss is on, where the labels only say which might be
    has_unseen_mask: bool = False  # the labels only say that, and the gradient did not show the rest
    loss_weight: float | None = None  # of the model's own loss in the script's, if the script uses that
    lowers_tokens: bool = False  # the loss makes some of the batch's own tokens less likely, as a negative reward does
    cut_early: Sequence[int] = ()  # the rows whose reply the script takes from the column of their unpadded length

    @staticmethod
    def of(seen: Mapping[str, Any]) -> "Observed":
        """Read what the recorder noted beside a batch."""
        given = {each.name: seen[each.name] for each in fields(Observed) if each.name in seen}
        readers: dict[str, Callable[[Any], Any]] = {"reads": np.array, "weighted": np.array, "reruns": Reruns.of}
        for key, read in (*readers.items(), ("generation", lambda each: Generation(**each))):
            if key in given:
                given[key] = read(given[key])
        given["steps"] = [Step(**each) for each in seen.get("steps", ())]
        return Observed(**given, is_recorded=True)
