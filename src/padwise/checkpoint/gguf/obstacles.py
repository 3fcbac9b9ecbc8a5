"""Why llama.cpp's ids for a GGUF file cannot be told. padwise then says so, and does not guess."""

from collections import Counter
from dataclasses import dataclass

from gguf import TokenType

from padwise.checkpoint.gguf.file import KIND, MERGES, PRE, SCORES, TOKENS
from padwise.checkpoint.gguf.pipelines import KINDS
from padwise.checkpoint.gguf.vocabulary import Vocabulary

_REFUSED = "llama.cpp refuses to load it"


@dataclass(frozen=True)
class Obstacle:
    key: str
    reason: str
    effect: str = ""  # in llama.cpp, where the file is at fault; empty where it may be padwise that lags


def obstacle(vocabulary: Vocabulary) -> Obstacle | None:
    gguf, kind = vocabulary.gguf, vocabulary.kind
    if KIND not in gguf.metadata:
        return Obstacle(KIND, "the file names no tokenizer model", _REFUSED)
    if kind not in KINDS:
        return Obstacle(KIND, f"padwise does not know the tokenizer model {kind!r}")
    if len(gguf.ids) < len(gguf.tokens):
        return Obstacle(TOKENS, f"the file has the token {Counter(gguf.tokens).most_common(1)[0][0]!r} twice", _REFUSED)
    if vocabulary.pre_name:
        return _in_bpe(vocabulary)
    return _in_scores(vocabulary) if kind in ("llama", "t5") else None


def _in_bpe(vocabulary: Vocabulary) -> Obstacle | None:
    if MERGES not in vocabulary.gguf.metadata and vocabulary.pre_name != "kimi-k2":
        return Obstacle(MERGES, "the file has no merges", _REFUSED)
    if vocabulary.pre is None:
        return Obstacle(PRE, f"padwise does not know the pre-tokenizer {vocabulary.pre_name!r}")
    ids = vocabulary.gguf.ids
    if lost := next((left + right for left, right in vocabulary.merges if left + right not in ids), None):
        return Obstacle(MERGES, f"a merge makes {lost!r}, which is no token", "llama.cpp spells it out, or drops it")
    return None


def _in_scores(vocabulary: Vocabulary) -> Obstacle | None:
    gguf = vocabulary.gguf
    scores = gguf.metadata.get(SCORES, [0.0] * len(gguf.tokens))
    if len(scores) < len(gguf.tokens):
        return Obstacle(SCORES, "the file has fewer scores than tokens", _REFUSED)
    if len({score for score, kind in zip(scores, gguf.types, strict=False) if kind == TokenType.NORMAL}) == 1:
        return Obstacle(
            SCORES, "all tokens have the same score", "llama.cpp cuts words at other places than training did"
        )
    return None
