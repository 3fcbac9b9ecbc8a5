"""Every rule, in the order in which the manual lists them."""

from collections.abc import Iterable
from difflib import get_close_matches

from padwise.audit.rule import Rule
from padwise.audit.rules import chat, data, files, pipeline, roles, running
from padwise.errors import PadwiseError

RULES: tuple[Rule, ...] = tuple(
    value
    for module in (files, roles, chat, pipeline, data, running)
    for value in vars(module).values()
    if isinstance(value, Rule)
)


def require_known(names: Iterable[str]) -> None:
    known = {rule.name for rule in RULES}
    for name in sorted(set(names) - known):
        guess = "".join(f" Did you mean {match}?" for match in get_close_matches(name, known, n=1))
        raise PadwiseError(f"There is no rule {name!r}.{guess} `padwise rules` lists them.")
