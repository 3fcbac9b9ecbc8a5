"""Mended post-processors, as `tokenizer.json` stores them."""

import json
from collections.abc import Sequence
from typing import Any

from tokenizers import Tokenizer, processors

from padwise.checkpoint.vocabulary import steps_of


def with_real_ids(backend: Tokenizer) -> dict[str, Any]:
    """Return the post-processor, with the vocabulary's id for each token that it names."""

    def real(text: str, stale: int) -> int:
        return stale if (found := backend.token_to_id(text)) is None else int(found)

    whole: dict[str, Any] = json.loads(backend.post_processor.__getstate__())
    for step in whole.get("processors", [whole]):
        for entry in step.get("special_tokens", {}).values():
            entry["ids"] = list(map(real, entry["tokens"], entry["ids"]))
        for key in step.keys() & {"cls", "sep"}:
            step[key][1] = real(*step[key])
    return whole


def framing_with(backend: Tokenizer, prefix: Sequence[int], suffix: Sequence[int]) -> dict[str, Any]:
    """Build a post-processor that puts these ids around each text, and keeps the step that trims offsets."""
    texts = {token_id: backend.id_to_token(token_id) for token_id in (*prefix, *suffix)}
    described: dict[str, Any] = json.loads(processors.TemplateProcessing("$A", "$A $B").__getstate__())

    def framed(text: str, type_id: int) -> list[dict[str, Any]]:
        before, after = (
            [{"SpecialToken": {"id": texts[i], "type_id": type_id}} for i in ids] for ids in (prefix, suffix)
        )
        return [*before, {"Sequence": {"id": text, "type_id": type_id}}, *after]

    described |= {
        "single": framed("A", 0),
        "pair": framed("A", 0) + framed("B", 1),
        "special_tokens": {text: {"id": text, "ids": [i], "tokens": [text]} for i, text in texts.items()},
    }
    kept = [step for step in steps_of(backend.post_processor) if step["type"] == "ByteLevel"]
    return {"type": "Sequence", "processors": [*kept, described]} if kept else described
