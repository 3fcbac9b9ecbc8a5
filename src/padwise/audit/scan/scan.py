"""What the data rules need to know of some rows: of one shard, and of all of them, in bounded memory."""

from collections.abc import Iterable

from padwise.audit.scan.coverage import CharacterCoverage
from padwise.audit.scan.evidence import Evidence
from padwise.audit.scan.samples import MOST_SAMPLES, Sample
from padwise.audit.scan.token_use import TokenUse
from padwise.batching.fill import LengthTally


class _Counts:
    def __init__(self, use: TokenUse) -> None:
        self.rows = self.tokens = 0
        self.use, self.coverage = use, CharacterCoverage()
        self.samples: list[Sample] = []
        self.bad = Evidence()
        self.control_text = Evidence()  # counts the tokens spelled
        self.double_bos, self.double_eos = Evidence(), Evidence()
        self.over_length = Evidence()  # counts what the cut costs: "ending" and "answer"
        self.left_out = Evidence()  # counts what the template does not render
        self.unsupervised = Evidence()
        self.ready_unknown = Evidence()
        self.prompts: dict[str, Evidence] = {}  # rows with no answer, which are a fault only among rows with one
        self.training_files: set[str] = set()


class ShardScan(_Counts):
    """Of one shard. It pickles, and holds no tokenizer."""

    def __init__(self, use: TokenUse) -> None:
        super().__init__(use)
        self.lengths: list[int] = []


class Scan(_Counts):
    """Of all the shards, which must come in the data's order."""

    def __init__(self, shards: Iterable[ShardScan], batch_size: int, limit: int | None) -> None:
        super().__init__(TokenUse(0))
        self.batch_size, self.limit, self.lengths = batch_size, limit, LengthTally(batch_size, limit)
        for seen in shards:
            self._absorb(seen)
        for file, prompts in self.prompts.items():
            if file in self.training_files:
                self.unsupervised.absorb(prompts)
        self.unsupervised.locations.sort(key=lambda location: (location.file, location.row))

    def _absorb(self, seen: ShardScan) -> None:
        self.rows += seen.rows
        self.tokens += seen.tokens
        self.samples += seen.samples[: MOST_SAMPLES - len(self.samples)]
        self.training_files |= seen.training_files
        for length in seen.lengths:
            self.lengths.add(length)
        for file, prompts in seen.prompts.items():
            self.prompts.setdefault(file, Evidence()).absorb(prompts)
        for name, part in vars(seen).items():
            if isinstance(part, Evidence | CharacterCoverage | TokenUse):
                getattr(self, name).absorb(part)
