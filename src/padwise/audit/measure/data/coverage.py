"""Count the data's characters, and those that the tokenizer loses, by script."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from padwise.audit.measure.evidence import Evidence, excerpt
from padwise.encoding.annotated_text import AnnotatedText
from padwise.encoding.tokenizing.lost_text import CharacterFate, unknown_runs
from padwise.encoding.tokenizing.pipeline import Pipeline
from padwise.encoding.tokenizing.tokens import Tokens
from padwise.records.reader import Row


@dataclass(frozen=True)
class ScriptLoss:
    script: str
    lost_chars: int
    chars: int


class CharacterCoverage:
    def __init__(self) -> None:
        self.characters: Counter[str] = Counter()
        self.unknown, self.dropped, self.removed = Evidence(), Evidence(), Evidence()  # each counts characters
        self.unk_tokens = 0

    def absorb(self, later: "CharacterCoverage") -> None:
        self.characters += later.characters
        self.unk_tokens += later.unk_tokens
        for name in ("unknown", "dropped", "removed"):
            getattr(self, name).absorb(getattr(later, name))

    @property
    def lost(self) -> Counter[str]:
        return self.unknown.counts + self.dropped.counts

    def add(self, texts: Sequence[tuple[Row, AnnotatedText, Tokens]], pipeline: Pipeline) -> None:
        content = "".join(text for _, annotated, _ in texts for text in annotated.content)
        counts = np.bincount(np.frombuffer(content.encode("utf-32-le", "replace"), np.uint32))
        seen = {chr(code): int(counts[code]) for code in np.flatnonzero(counts)}
        self.characters.update(seen)
        # Rows are searched only for the characters, usually none, that this batch is known to lose.
        for fate, evidence in ((CharacterFate.DROPPED, self.dropped), (CharacterFate.REMOVED, self.removed)):
            if lost := {character: n for character, n in seen.items() if pipeline.fates[character] is fate}:
                evidence.counts.update(lost)
                for row, annotated, _ in texts:
                    if present := lost.keys() & set("".join(annotated.content)):
                        evidence.add(row, excerpt(annotated.text, min(map(annotated.text.find, present))))
        if (unk_id := pipeline.unk_id) is not None:
            for row, annotated, tokens in texts:
                if found := int(np.count_nonzero(tokens.array == unk_id)):
                    self.unk_tokens += found
                    unk_text = pipeline.backend.id_to_token(unk_id)
                    for offset, run in unknown_runs(annotated.text, tokens, unk_id, unk_text):
                        self.unknown.add(row, excerpt(annotated.text, offset))
                        self.unknown.counts.update(run)

    def by_script(self, lost: Mapping[str, int]) -> list[ScriptLoss]:
        """Group the `lost` characters by Unicode script, the worst first."""
        if not lost:
            return []
        totals = _by_script(self.characters)
        return [ScriptLoss(script, n, max(totals[script], n)) for script, n in _by_script(lost).most_common()]


def _by_script(characters: Mapping[str, int]) -> Counter[str]:
    from fontTools import unicodedata

    scripts: Counter[str] = Counter()
    for character, number in characters.items():
        scripts[unicodedata.script_name(unicodedata.script(character))] += number
    return scripts
