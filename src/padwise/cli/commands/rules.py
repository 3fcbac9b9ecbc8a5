"""`padwise rules`."""

from typing import Annotated

from typer import Argument

from padwise.cli import options


def rules(name: Annotated[str | None, Argument(metavar="[NAME]", help="A rule to explain.")] = None) -> None:
    """List the rules of `check`, or explain one."""
    from padwise.audit.report.manual import explain, overview
    from padwise.terminal import print_trimmed

    print_trimmed(options.console(), list(overview() if name is None else explain(name)))
