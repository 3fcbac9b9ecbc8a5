"""Which of a model's tokens its weights never learned."""

from collections.abc import Collection

from padwise.checkpoint.checkpoint import Checkpoint
from padwise.checkpoint.settings import config_setting
from padwise.checkpoint.weights.untrained import untrained_rows


def untrained_tokens(checkpoint: Checkpoint, ids: Collection[int], *, in_base: bool = False) -> dict[int, str]:
    """Each with the sign of it; none if no rows can be read. An adapter's saved rows count, unless `in_base`."""
    saved = checkpoint.adapter.saved_input if checkpoint.adapter and not in_base else None
    table = saved or (checkpoint.embeddings.input if checkpoint.embeddings else None)
    if table is None or table.read is None:
        return {}
    std = config_setting(checkpoint, "initializer_range") or config_setting(checkpoint, "initializer_factor")
    is_known = std is not None and isinstance(std.value, float | int)
    return untrained_rows(table, ids, checkpoint.token_count, std.value if std and is_known else None)


def untrained_outputs(checkpoint: Checkpoint, ids: Collection[int]) -> dict[int, str]:
    """The same for the rows of an output head that is not tied."""
    head = (
        checkpoint.embeddings.own_head
        if ids and checkpoint.embeddings and not checkpoint.embeddings.quantised
        else None
    )
    return untrained_rows(head, ids, checkpoint.token_count, None) if head else {}
