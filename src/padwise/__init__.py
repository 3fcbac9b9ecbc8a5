"""Get a language model's special tokens and padding right.

A sequence gets the same result in any batch as it gets alone, and only the template writes control tokens.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from padwise.errors import (
    BatchError,
    DataError,
    ModelError,
    PadwiseError,
    PadwiseWarning,
    RecordError,
    TemplateError,
    missing_extra,
)
from padwise.version import __version__ as __version__

if TYPE_CHECKING:
    from padwise.audit.check import check
    from padwise.audit.check_batch import check_batch
    from padwise.audit.finding import Finding
    from padwise.audit.report.report import Report
    from padwise.audit.trainer.callback import CheckCallback
    from padwise.audit.trainer.check_trainer import check_trainer
    from padwise.batching.collator import Collator
    from padwise.batching.packing.dataset import pack_dataset
    from padwise.batching.packing.plan import PackingPlan, plan_packing
    from padwise.batching.sampler import TokenBudgetSampler
    from padwise.checkpoint.conventions import Conventions
    from padwise.checkpoint.spec import TokenSpec
    from padwise.editing.add_tokens import add_tokens
    from padwise.editing.fix import fix
    from padwise.editing.tokenizer_training.train import train_tokenizer
    from padwise.encoding.example import Example
    from padwise.encoding.tokenizer import SafeTokenizer
    from padwise.jobs.cluster import Cluster
    from padwise.runtime.generation.generator import Generator
    from padwise.runtime.generation.request import Completion, Update
    from padwise.runtime.pooling.classifier import Classification, Classifier
    from padwise.runtime.pooling.embedder import Embedder
    from padwise.runtime.pooling.entities import Entity
    from padwise.runtime.scoring.scorer import Score, Scorer
    from padwise.runtime.trainer import log_savings, use_sampler
    from padwise.runtime.unpad.savings import Savings
    from padwise.runtime.unpad.switch import savings, unpad

__all__ = [
    "BatchError",
    "CheckCallback",
    "Classification",
    "Classifier",
    "Cluster",
    "Collator",
    "Completion",
    "Conventions",
    "DataError",
    "Embedder",
    "Entity",
    "Example",
    "Finding",
    "Generator",
    "ModelError",
    "PackingPlan",
    "PadwiseError",
    "PadwiseWarning",
    "RecordError",
    "Report",
    "SafeTokenizer",
    "Savings",
    "Score",
    "Scorer",
    "TemplateError",
    "TokenBudgetSampler",
    "TokenSpec",
    "Update",
    "add_tokens",
    "check",
    "check_batch",
    "check_trainer",
    "fix",
    "log_savings",
    "pack_dataset",
    "plan_packing",
    "savings",
    "train_tokenizer",
    "unpad",
    "use_sampler",
]

# Imported on first use, so that `import padwise` costs nothing.
_MODULE_OF = {
    "CheckCallback": "audit.trainer.callback",
    "Classification": "runtime.pooling.classifier",
    "Classifier": "runtime.pooling.classifier",
    "Cluster": "jobs.cluster",
    "Collator": "batching.collator",
    "Completion": "runtime.generation.request",
    "Conventions": "checkpoint.conventions",
    "Embedder": "runtime.pooling.embedder",
    "Entity": "runtime.pooling.entities",
    "Example": "encoding.example",
    "Finding": "audit.finding",
    "Generator": "runtime.generation.generator",
    "PackingPlan": "batching.packing.plan",
    "Report": "audit.report.report",
    "SafeTokenizer": "encoding.tokenizer",
    "Savings": "runtime.unpad.savings",
    "Score": "runtime.scoring.scorer",
    "Scorer": "runtime.scoring.scorer",
    "TokenBudgetSampler": "batching.sampler",
    "TokenSpec": "checkpoint.spec",
    "Update": "runtime.generation.request",
    "add_tokens": "editing.add_tokens",
    "check": "audit.check",
    "check_batch": "audit.check_batch",
    "check_trainer": "audit.trainer.check_trainer",
    "fix": "editing.fix",
    "log_savings": "runtime.trainer",
    "pack_dataset": "batching.packing.dataset",
    "plan_packing": "batching.packing.plan",
    "savings": "runtime.unpad.switch",
    "train_tokenizer": "editing.tokenizer_training.train",
    "unpad": "runtime.unpad.switch",
    "use_sampler": "runtime.trainer",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'padwise' has no attribute {name!r}")
    try:
        return getattr(import_module(f"padwise.{_MODULE_OF[name]}"), name)
    except ModuleNotFoundError as error:
        if error.name not in ("torch", "numba", "llvmlite"):
            raise
        raise missing_extra("torch", f"padwise.{name}") from error


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
