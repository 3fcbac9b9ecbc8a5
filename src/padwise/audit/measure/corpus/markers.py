"""What a model's tokenizer says should stand between documents."""

from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise

from padwise.checkpoint.checkpoint import Checkpoint
from padwise.checkpoint.spec import TokenSpec
from padwise.encoding.frame import Frame
from padwise.encoding.record_encoder import RecordEncoder
from padwise.errors import PadwiseError
from padwise.records.record import Chat


@dataclass(frozen=True)
class Markers:
    separators: tuple[int, ...]  # the EOS, and the other ids that stop generation
    bos: int | None  # if it is a token of its own
    adds_bos: bool
    special: tuple[int, ...]  # those, and all other special tokens
    unk: int | None  # if it has no other role
    vocabulary: int  # one more than the highest id that has both a token and an embedding
    after_turn: tuple[int, ...]  # what the chat template writes after a separator that ends a turn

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
            tuple(
                after
                for token, after in pairwise(_sample_chat(checkpoint, spec))
                if token in separators and after != bos
            ),
        )


def _sample_chat(checkpoint: Checkpoint, spec: TokenSpec) -> list[int]:
    messages = [{"role": role, "content": "Hi"} for role in ("user", "assistant") * 2]
    with suppress(PadwiseError):  # the rules on the template report that
        if checkpoint.template:
            encoder = RecordEncoder(checkpoint, spec)
            return encoder.example(encoder.plan(Chat(messages))).input_ids
    return []
