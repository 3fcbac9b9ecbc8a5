"""Every rule, in the order in which the manual lists them."""

from collections.abc import Collection

from padwise.audit.ignores import FileIgnores
from padwise.audit.rules import corpus, run, server, sources, training
from padwise.audit.rules.batch import (
    endings,
    formats,
    heads,
    labels,
    layout,
    media,
    prompts,
    rollouts,
    speech,
    unchecked,
)
from padwise.audit.rules.batch import ids as batch_ids
from padwise.audit.rules.data import images as data_images
from padwise.audit.rules.data import tokens as data_tokens
from padwise.audit.rules.data import training_rows
from padwise.audit.rules.model import adapter, chat, files, gguf, ids, pad, pipeline, pooling, stops, template, weights
from padwise.audit.rules.model import images as model_images
from padwise.audit.rules.release import merge, settings, tokens
from padwise.audit.rules.release import weights as release_weights
from padwise.audit.rules.rule import Rule
from padwise.errors import PadwiseError
from padwise.wording import did_you_mean

_MODULES = (
    *(files, ids, pad, chat, stops, template, pipeline, pooling, gguf, model_images, weights, adapter),
    *(data_tokens, training_rows, data_images, corpus, run),
    *(tokens, settings, release_weights, merge),
    server,
    *(endings, labels, formats, rollouts, prompts, layout, heads, batch_ids, media, unchecked, speech),
    *(training, sources),
)
RULES = tuple(value for module in _MODULES for value in vars(module).values() if isinstance(value, Rule))


def known_rules(given: Collection[str]) -> list[str]:
    """List what a caller ignores. Raise unless each entry is a known rule's name, alone or as `RULE:FILES`."""
    FileIgnores.of(entries := [given] if isinstance(given, str) else list(given))
    known = {rule.name for rule in RULES}
    for name in sorted({entry.partition(":")[0] for entry in entries} - known):
        raise PadwiseError(f"There is no rule {name!r}.{did_you_mean(name, known)} `padwise rules` lists them.")
    return entries
