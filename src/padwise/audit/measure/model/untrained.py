"""Which of a model's tokens its weights never learned."""

from collections.abc import Collection

from padwise.checkpoint.checkpoint import Checkpoint
from padwise.checkpoint.settings import config_setting
from padwise.checkpoint.weights.untrained import Sign, untrained_rows


def untrained_tokens(checkpoint: Checkpoint, ids: Collection[int]) -> dict[int, Sign]:
    """Find the tokens whose input rows look untrained, each with its sign. Unreadable rows give none."""
    if not ids or (table := checkpoint.input_rows) is None:
        return {}
    std = config_setting(checkpoint, "initializer_range") or config_setting(checkpoint, "initializer_factor")
    is_known = std is not None and isinstance(std.value, float | int)
    return untrained_rows(table, ids, checkpoint.token_count, std.value if std and is_known else None)


def untrained_outputs(checkpoint: Checkpoint, ids: Collection[int]) -> dict[int, Sign]:
    """Find the tokens whose rows look untrained in an output head that is not tied."""
    head = checkpoint.head_rows if ids else None
    return untrained_rows(head, ids, checkpoint.token_count, None) if head else {}


def surely(signs: dict[int, Sign]) -> set[int]:
    """Return the tokens whose sign leaves no doubt."""
    return {token_id for token_id, sign in signs.items() if not sign.is_doubtful}
