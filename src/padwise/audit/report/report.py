"""`Report`: what a check found, in each of its forms."""

from dataclasses import dataclass, field
from typing import Any

from padwise.audit.model_paths import ModelPaths
from padwise.audit.report.html import as_html
from padwise.audit.report.json_object import as_json_object
from padwise.audit.report.markdown import as_markdown
from padwise.audit.report.results import Results
from padwise.audit.report.sarif import as_sarif
from padwise.audit.report.text import as_plain_text


@dataclass(frozen=True)
class Report(Results):
    """What `check`, `check_batch` or `check_trainer` found. Printing it gives the command's text report.

    Attributes:
        model: The model's name or path.
        spec: Its special tokens, as a `TokenSpec`.
        findings: Each `Finding`, the worst first. `ok` is true if none is an error.
        skipped: The rules that could not run, each with its `rule` and `reason`.
        data: Counts of the data's rows, tokens and lost characters. None if no data was given.
        probe: For each way of padding, how far results were from running alone. None if the model was not run.
        recipe: For each use of the model, a sentence on how to batch it safely.
        against: What changed from the base model. None if no base was given.
        samples: The data's first rows, token by token.
        compared: For batches and tokenized data, what they were compared with, and how many rows. Otherwise None.
        stopping: How likely the model is to end a reply where it should. None if that was not measured.
        complete: False if a part of the model could not be read, so that the rules on it did not run.
        server: What a running server made of each text and chat, and where it stopped. None if no server was given.
        held_back: What a dry run's command tried to do, such as "deleting", each with its files or hosts.
    """

    _known_paths: ModelPaths | None = field(default=None, repr=False, compare=False, kw_only=True)

    @property
    def _paths(self) -> ModelPaths:
        return self._known_paths or ModelPaths.in_folder(self.model)

    def to_dict(self) -> dict[str, Any]:
        """Return the report as `--format json` writes it."""
        return as_json_object(self)

    def to_sarif(self) -> dict[str, Any]:
        """Return the report as a SARIF 2.1.0 log, for code-scanning services."""
        return as_sarif(self, self._paths)

    def to_markdown(self) -> str:
        """Write the findings, the changes from the base and what was not checked as Markdown, for a pull request."""
        return as_markdown(self)

    def to_html(self) -> str:
        """Return the report as one HTML page, with no script and nothing to fetch."""
        return as_html(self)

    def __str__(self) -> str:
        return as_plain_text(self)
