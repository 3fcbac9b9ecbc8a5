"""The ids that play each role in a batch."""

from dataclasses import dataclass

from padwise.checkpoint.checkpoint import Checkpoint
from padwise.checkpoint.settings import config_setting, ids_in, placeholder_ids
from padwise.checkpoint.spec import Token, TokenSpec
from padwise.checkpoint.stops import ending_ids

MEDIA = ("image", "video", "audio")


@dataclass(frozen=True)
class RoleIds:
    """The ids of each role: from the tokenizer, or from the config where the tokenizer has no such token."""

    pads: frozenset[int]
    openers: frozenset[int]  # BOS and [CLS]
    closers: frozenset[int]  # EOS and [SEP]
    ends: frozenset[int]  # what ends a text or a turn
    unknown: frozenset[int]
    media: frozenset[int]  # the placeholders of images and the like, and the tokens around them
    special: frozenset[int]  # all that text cannot be tokenized into

    @staticmethod
    def of(checkpoint: Checkpoint, spec: TokenSpec) -> "RoleIds":
        def ids(*tokens: Token | None, setting: str = "") -> frozenset[int]:
            named = frozenset(token.id for token in tokens if token)
            return named or frozenset(ids_in(config_setting(checkpoint, setting)) if setting else ())

        eos = ids(spec.eos, setting="eos_token_id")
        placeholders = (tokenizers_placeholder(checkpoint, kind) for kind in MEDIA)
        special = {token.id for text, token in checkpoint.added_tokens.items() if token.special and text[1:]}
        has_use_for_unk = checkpoint.backend is not None and getattr(checkpoint.backend.model, "unk_token", True)
        others = ids(*(token for role, token in spec.roles.items() if role not in ("unk", "pad")))
        return RoleIds(
            pads=ids(spec.pad) | ids(setting="pad_token_id") or eos,  # with no pad, people use EOS
            openers=ids(spec.bos, spec.cls, setting="bos_token_id"),
            closers=eos | ids(spec.sep),
            ends=eos | ending_ids(checkpoint),
            unknown=ids(spec.unk),
            media=frozenset(placeholder_ids(checkpoint) | {each for each in placeholders if each is not None}) - others,
            special=frozenset(special - (ids(spec.unk) - others) if has_use_for_unk else special),
        )


def tokenizers_placeholder(checkpoint: Checkpoint, kind: str) -> int | None:
    """Return the id that a processor writes for one of `MEDIA`, where the tokenizer names one."""
    text = getattr(checkpoint.tokenizer, "special_tokens_map", {}).get(f"{kind}_token")
    return checkpoint.id_of(str(text)) if text else None


def configs_placeholder(checkpoint: Checkpoint, kind: str) -> int | None:
    """Return the id at which the model puts the features of one of `MEDIA`."""
    settings = (config_setting(checkpoint, f"{kind}_token_{suffix}") for suffix in ("id", "index"))
    return next((token_id for setting in settings for token_id in ids_in(setting)), None)
