"""`check_batch`: apply the batch rules to what any collator made."""

from collections.abc import Collection, Mapping
from typing import Any, get_args

from padwise.audit.batch.parsed_batch import read_batch
from padwise.audit.report.report import Report
from padwise.audit.rules.registry import apply_rules, require_known
from padwise.audit.rules.subject import Subject
from padwise.batching.collator import Task
from padwise.checkpoint.reading import ModelSource, read_checkpoint
from padwise.checkpoint.spec import build_spec
from padwise.errors import require_one_of
from padwise.sources import TokenizerSource


def check_batch(
    batch: Mapping[str, Any],
    model: ModelSource,
    task: Task | None = None,
    *,
    ignore: Collection[str] = (),
    tokenizer: TokenizerSource | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
) -> Report:
    """Find what would go wrong, without an error, in `model(**batch)`. The model is not run.

    >>> batch = {"input_ids": [[15496, 0, 50256]], "attention_mask": [[1, 1, 1]], "labels": [[15496, 0, -100]]}
    >>> [finding.rule for finding in check_batch(batch, "openai-community/gpt2").findings]
    ['eos-not-trained']

    Args:
        batch: Any collator's output: tensors, arrays or lists, under the names that the model takes.
        model: A hub id, a path, or a loaded transformers model. For a packed batch pass the loaded model, since a name
            does not say which attention it runs.
        task: What the batch is for: "causal", "generate", "mlm", "seq2seq" or "classify". A batch with labels is taken
            to train the model's own task. With neither, the rules that need one are skipped.
        ignore: Names of rules to skip.
        tokenizer: A hub id, a path or a loaded tokenizer, to use in place of the model's own.
        revision: The branch, tag or commit of a hub model.
        trust_remote_code: Run Python code that comes with the model. Without this, none runs.
    """
    ignore = [ignore] if isinstance(ignore, str) else ignore
    require_known(ignore)
    require_one_of("task", task, (*get_args(Task), None))
    checkpoint = read_checkpoint(model, tokenizer=tokenizer, revision=revision, trust_remote_code=trust_remote_code)
    checkpoint.require_readable()
    spec = build_spec(checkpoint)
    subject = Subject(checkpoint, spec, parsed_batch=read_batch(batch, checkpoint, spec, task))
    return Report(checkpoint.name, spec, *apply_rules(subject, ignore), None, None, {})
