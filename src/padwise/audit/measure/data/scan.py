"""What the data rules need to know of some rows: of one shard, and of all of them, in bounded memory."""

from collections import Counter
from collections.abc import Collection, Iterable

from padwise.audit.ignores import FileIgnores
from padwise.audit.measure.data.coverage import CharacterCoverage
from padwise.audit.measure.data.samples import MOST_SAMPLES, Sample
from padwise.audit.measure.data.token_use import TokenUse
from padwise.audit.measure.evidence import Evidence
from padwise.batching.fill import LengthTally
from padwise.messages.message import Repair
from padwise.records.read_log import ReadLog


class _Counts:
    def __init__(self, use: TokenUse) -> None:
        self.rows = self.tokens = self.images = 0
        self.use, self.coverage = use, CharacterCoverage()
        self.log = ReadLog()
        self.samples: list[list[Sample]] = []  # the examples of each of the first rows
        self.bad = Evidence()
        self.bad_images, self.unmatched_images, self.cut_images = Evidence(), Evidence(), Evidence()
        self.bare_tags = Evidence()  # chats that spell an image's tag, and have no image
        self.control_text = Evidence()  # counts the tokens spelled
        self.marker_text = Evidence()  # the same for markers that are plain text to the model
        self.double_bos, self.double_eos = Evidence(), Evidence()
        self.over_length = Evidence()  # counts what the cut costs: "ending" and "answer"
        self.left_out = Evidence()  # counts what the template does not render
        self.dropped_replies = Evidence()  # the bad rows of which it leaves out a whole reply
        self.unsupervised = Evidence()
        self.ready_unknown = Evidence()
        self.prompts: dict[str, Evidence] = {}  # rows with no answer, which are a fault only among rows with one
        self.training_files: set[str] = set()
        self.garbled_calls = Evidence()
        self.repairs: dict[Repair, Evidence] = {}
        self.unused_columns: dict[str, Evidence] = {}  # each counts its rows by the name of their `Content`
        self.same_sides, self.two_prompts = Evidence(), Evidence()
        self.text_lines = Counter[str]()  # by file: the lines that are trained as documents
        self.broken_lines: dict[str, Evidence] = {}  # those of them that end in mid-sentence


class ShardScan(_Counts):
    """The counts of one shard. It pickles, and holds no tokenizer."""

    def __init__(self, use: TokenUse) -> None:
        super().__init__(use)
        self.file = ""  # a shard holds the rows of one
        self.lengths: list[int] = []


class Scan(_Counts):
    """The counts of all the shards, which must come in the data's order."""

    def __init__(
        self, shards: Iterable[ShardScan], batch_size: int, limit: int | None, ignore: Collection[str] = ()
    ) -> None:
        super().__init__(TokenUse(0))
        self.batch_size, self.limit, self.lengths = batch_size, limit, LengthTally(batch_size, limit)
        self._without_ignored: dict[str, Scan] = {}
        ignores = FileIgnores.of(ignore)
        # Only the first rows of a fault are kept, so ignored files cannot be taken out afterwards.
        parts = {rule: Scan((), batch_size, limit) for rule in ignores.rules}
        for seen in shards:
            self._absorb(seen)
            ignored = ignores.rules_for(seen.file)
            for rule, part in parts.items():
                if rule in ignored:
                    self._without_ignored[rule] = part
                else:
                    part._absorb(seen)
        for scan in (self, *parts.values()):
            scan._finish()

    def seen_by(self, rule: str) -> "Scan":
        """Return the scan without the files in which the rule is ignored."""
        return self._without_ignored.get(rule, self)

    def _finish(self) -> None:
        for file, prompts in self.prompts.items():
            if file in self.training_files:
                self.unsupervised.absorb(prompts)
        self.unsupervised.locations.sort(key=lambda location: (location.file, location.row))

    def _absorb(self, seen: ShardScan) -> None:
        self.rows += seen.rows
        self.tokens += seen.tokens
        self.images += seen.images
        self.samples += seen.samples[: MOST_SAMPLES - len(self.samples)]
        self.training_files |= seen.training_files
        for length in seen.lengths:
            self.lengths.add(length)
        self.text_lines += seen.text_lines
        for name, part in vars(seen).items():
            if isinstance(part, Evidence | CharacterCoverage | TokenUse | ReadLog):
                getattr(self, name).absorb(part)
            elif type(part) is dict:
                for key, evidence in part.items():
                    getattr(self, name).setdefault(key, Evidence()).absorb(evidence)
