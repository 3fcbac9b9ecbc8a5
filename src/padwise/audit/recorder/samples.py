"""Write down each sample that a model draws, with the prompt that it was drawn from."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any


def samples_of_generate(output: Any, batch: Mapping[str, Any], model: str) -> Iterator[dict[str, Any]]:
    """Part a decoder's output into prompts and samples, without their pads. `batch` is the call as it was recorded."""
    rows, prompts, seen = getattr(output, "sequences", output), batch["input_ids"], batch["seen"]
    width, settings = len(prompts[0]), seen.get("generation")
    masks = batch.get("attention_mask") or [[1] * width] * len(prompts)
    is_whole = isinstance(masks, list) and len(masks[0]) == width and "soft" not in seen  # and not partly in a cache
    if not settings or not is_whole or getattr(rows, "ndim", 0) != 2 or len(rows) % len(prompts):
        return
    # A row that a stop string or a criterion ends is filled up with pads, though it has no stop id.
    filler = settings["pad_id"] if settings["stop_strings"] or settings["has_own_criteria"] else None
    for number, row in enumerate(rows.tolist()):
        prompt, mask = (each[number * len(prompts) // len(rows)] for each in (prompts, masks))
        ids = row[width:] if row[:width] == prompt else row  # The output holds no prompt that came as embeddings.
        stop = next((at for at, each in enumerate(ids) if each in settings["stop_ids"]), None)
        ids = ids if stop is None else ids[: stop + 1]
        while stop is None and ids and ids[-1] == filler:
            ids.pop()
        yield {
            "prompt": [each for each, is_real in zip(prompt, mask) if is_real],  # noqa: B905 (Python 3.9)
            "ids": ids,
            "has_stopped": stop is not None,
            "may_end_in_pad": stop is not None and ids[-1] == filler,
            "model": model,
        }


def sample_of_completion(completion: Any) -> dict[str, Any]:
    """Read what `padwise.Generator` returns."""
    prompt, ids = (list(map(int, each)) for each in (completion.prompt_ids, completion.token_ids))
    return {"prompt": prompt, "ids": ids, "has_stopped": completion.finish_reason == "stop"}


def append_samples(path: Path, samples: Iterable[Mapping[str, Any]]) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.write("".join(json.dumps(each) + "\n" for each in samples if each["ids"]))
