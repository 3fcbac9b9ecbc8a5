"""What the rules look at: a model, and perhaps its data, its results when run, or a batch."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Flag, auto
from functools import cached_property
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from padwise.audit.finding import Location
from padwise.audit.measure.batch.examined import ExaminedBatch
from padwise.audit.measure.batch.parsed_batch import ParsedBatch
from padwise.audit.measure.corpus.corpus import Corpus
from padwise.audit.measure.data.scan import Scan
from padwise.audit.measure.release.loss import Scores
from padwise.audit.measure.release.merge import MergeGap
from padwise.audit.measure.release.release import Release
from padwise.audit.measure.run.layouts import LayoutResult
from padwise.audit.measure.run.run import Run
from padwise.audit.measure.run.stopping import Stopping
from padwise.audit.measure.server.served import Served
from padwise.audit.measure.training import Training
from padwise.batching.collator import Task
from padwise.checkpoint.chat.format import ChatFormat
from padwise.checkpoint.checkpoint import NO_BASE, Checkpoint
from padwise.checkpoint.files import TOKENIZER_CONFIG, TOKENIZER_JSON
from padwise.checkpoint.gguf.file import ROLE_KEYS, Gguf
from padwise.checkpoint.spec import TokenSpec
from padwise.checkpoint.vocabulary import saved_pipeline
from padwise.checkpoint.weights.embeddings import Embeddings
from padwise.encoding.frame import Frame

NO_DATA = "no data was given"
NO_ROWS_OF_DATA = "the data is token files"
NO_WEIGHTS = "no weights"
NO_ROWS = "no config gives the number of embedding rows"


class Skip(Exception):
    """Raised by a rule that lacks what it needs, with the reason."""


class Needs(Flag):
    """What must hold for a rule to apply. Where it does not, the rule is left out, and is not listed as skipped."""

    NOTHING = 0
    MODEL_AT_REST = auto()  # A model in training has its batches, and `padwise check` will see the files that it saves.
    TEMPLATE_IN_USE = auto()  # A run on plain documents never renders the chat template.
    COLLATED_BATCH = auto()  # The rows of a file still await their collator, and the data's rules count them.
    DATA_AT_REST = auto()  # The rows of a run have been tokenized and cut, and its own ids show how.
    TRAINED_BATCH = auto()  # A batch that is only scored teaches nothing.
    GGUF_FILE = auto()
    GENERATING_MODEL = auto()


_Part = TypeVar("_Part")


def _present(part_or_reason: _Part | str) -> _Part:
    if isinstance(part_or_reason, str):
        raise Skip(part_or_reason)
    return part_or_reason


@dataclass(frozen=True)
class Subject:
    """What the rules look at. Asking for a part that is not there skips the rule that asks."""

    checkpoint: Checkpoint
    spec: TokenSpec
    max_lost: float = 0.0
    scan_or_reason: Scan | str = NO_DATA
    run: Run = field(default_factory=Run)
    examined_batch: ExaminedBatch | None = None
    recorded: Training | None = None
    compared_with: Release | None = None
    server: Served | None = None
    lacks: Needs = Needs.NOTHING
    token_files: Corpus | str = NO_DATA

    def has(self, needs: Needs) -> bool:
        """Say whether a rule with these needs applies."""
        lacks = self.lacks
        if self.checkpoint.gguf is None:
            lacks |= Needs.GGUF_FILE
        if not self.spec.architecture.generates:
            lacks |= Needs.GENERATING_MODEL
        if self.examined_batch and not self.examined_batch.parsed.is_trained:
            lacks |= Needs.TRAINED_BATCH
        return not needs & lacks

    @property
    def gguf(self) -> Gguf:
        return _present(self.checkpoint.gguf or "the model is no GGUF file")

    @property
    def served(self) -> Served:
        return _present(self.server or "no server was given")

    @property
    def training(self) -> Training:
        return _present(self.recorded or "no trainer was given")

    @property
    def examined(self) -> ExaminedBatch:
        return _present(self.examined_batch or "no batch was given")

    @property
    def batch(self) -> ParsedBatch:
        return self.examined.parsed

    @property
    def task(self) -> Task:
        if self.batch.task is None:
            raise Skip("the batch has no labels, and no task was given")
        return self.batch.task

    def labels(self, *tasks: Task) -> NDArray[np.int64] | None:
        """Return the batch's labels, or None if its task is not in `tasks` or the model wrote the trained text."""
        if self.batch.is_sampled or self.task not in tasks:
            return None
        if self.batch.labels is None and self.batch.is_trained:
            raise Skip("the batch has no labels")
        return self.batch.labels

    @property
    def scan(self) -> Scan:
        return _present(self.scan_or_reason)

    @property
    def corpus(self) -> Corpus:
        return _present(self.token_files)

    @property
    def probe(self) -> Mapping[str, LayoutResult]:
        return _present(self.run.probe)

    @property
    def release(self) -> Release:
        return _present(self.compared_with or "no model to compare with was given")

    @property
    def base(self) -> Checkpoint | None:
        """The model that this one was made from, for a rule that can do without it."""
        return self.compared_with.base if self.compared_with else None

    @property
    def stopping(self) -> Stopping:
        return _present(self.run.stopping)

    @property
    def merge(self) -> MergeGap:
        return _present(self.run.merge)

    @property
    def scores(self) -> Scores:
        return _present(self.run.scores)

    @property
    def backend(self) -> Tokenizer:
        if self.checkpoint.backend is None:
            raise Skip(self.checkpoint.backend_problem)
        return self.checkpoint.backend

    @property
    def frame(self) -> Frame:
        return Frame.of(self.backend.post_processor)

    @property
    def chat(self) -> ChatFormat | None:
        """Return the chat format, or None for a model without a template."""
        if self.checkpoint.tokenizer_problem == NO_BASE and self.checkpoint.template is None:
            raise Skip(NO_BASE)
        if isinstance(self.checkpoint.chat, Exception):
            raise Skip("the chat template fails")
        return self.checkpoint.chat

    def require_base(self) -> None:
        if self.checkpoint.base_problem:
            raise Skip(NO_BASE)

    def require_weights(self) -> Embeddings:
        self.require_base()
        if (found := self.checkpoint.embeddings) is None:
            raise Skip(NO_WEIGHTS if self.checkpoint.reads_weights else "the weights were left out")
        if found.input.read is None or (found.quantised and not self.checkpoint.gguf):
            raise Skip("the embeddings are quantised")
        return found

    @cached_property
    def saved_tokenizer(self) -> Tokenizer | None:
        return saved_pipeline(self.checkpoint.tokenizer_files)

    def role_location(self, role: str) -> Location:
        """Return the place where the tokenizer names this role, or would name it."""
        if gguf := self.checkpoint.tokenizer_files.gguf:
            return Location(gguf.name, ROLE_KEYS[role])
        token = self.spec.roles[role]
        return Location(token.sources[0] if token else TOKENIZER_CONFIG, f"{role}_token")

    def require_readable(self, *files: str) -> None:
        paths = self.checkpoint.tokenizer_files.paths
        for file in files:
            is_broken_json = file == TOKENIZER_JSON and file in paths and self.saved_tokenizer is None
            if is_broken_json or file in self.checkpoint.unreadable:
                raise Skip(f"{file} cannot be read")
