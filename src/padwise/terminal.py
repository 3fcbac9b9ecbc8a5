"""The parts that everything printed is made of. Users' text stays text in them."""

from collections.abc import Sequence

from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from padwise.wording import printable, without_commands

MAX_WIDTH = 110
SEVERITY_STYLES = {"error": "bold red", "warning": "yellow", "note": "cyan"}


def cell(text: object, style: str = "") -> Text:
    """Make text that is never read as markup, and holds nothing that a terminal would obey."""
    return Text(printable(str(text)), style=style)


def heading(title: str, detail: str = "") -> Text:
    return Text.assemble("\n", cell(title, "bold underline"), "  ", cell(detail, "dim"))


def grid(rows: Sequence[Sequence[Text | str]], right: Sequence[int] = ()) -> Padding:
    """Make indented columns, of which those in `right` are aligned right."""
    table = Table.grid(padding=(0, 2))
    for column in range(max(map(len, rows), default=0)):
        table.add_column(justify="right" if column in right else "left", overflow="fold")
    for row in rows:
        table.add_row(*(each if isinstance(each, Text) else cell(each) for each in row))
    return Padding(table, (0, 0, 0, 2), expand=False)


def print_trimmed(console: Console, parts: Sequence[RenderableType]) -> None:
    """Print within `MAX_WIDTH`, without the spaces that tables leave at the ends of lines."""
    with console.capture() as capture:
        for part in parts:
            is_one_line = isinstance(part, Text) and bool(part.no_wrap)
            console.print(part, width=min(console.width, MAX_WIDTH), soft_wrap=is_one_line)
    console.file.write(
        "".join(without_commands(line.rstrip()) + "\n" for line in capture.get().lstrip("\n").splitlines())
    )
