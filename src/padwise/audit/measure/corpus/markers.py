"""What a model's tokenizer says should stand between documents."""

from dataclasses import dataclass

from padwise.checkpoint.checkpoint import Checkpoint
from padwise.checkpoint.spec import TokenSpec
from padwise.encoding.frame import Frame


@dataclass(frozen=True)
class Markers:
    separators: tuple[int, ...]  # the EOS, and the other ids that stop generation
    bos: int | None  # if it is a token of its own
    adds_bos: bool
    special: tuple[int, ...]  # those, and all other special tokens
    unk: int | None  # if it has no other role
    vocabulary: int  # one more than the highest id that has both a token and an embedding

    @staticmethod
    def of(checkpoint: Checkpoint, spec: TokenSpec) -> "Markers":
        backend = checkpoint.require_backend()
        ending = spec.eos or spec.sep
        separators = tuple(dict.fromkeys([*([ending.id] if ending else []), *spec.effective_stop_ids]))
        added = backend.get_added_tokens_decoder()
        roles = {token.id for token in spec.roles.values() if token}
        special = {*separators, *roles, *(each for each, token in added.items() if token.special)}
        bos = spec.bos.id if spec.bos and spec.bos.id not in separators else None
        tokens = max(backend.get_vocab_size(), max(added, default=0) + 1)
        return Markers(
            separators,
            bos,
            bos in Frame.of(backend.post_processor).prefix,
            tuple(sorted(special)),
            spec.unk.id if spec.unk and spec.unk.id not in (*separators, bos) else None,
            min(tokens, spec.embedding_rows or tokens),
        )
