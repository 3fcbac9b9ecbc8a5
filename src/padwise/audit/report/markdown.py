"""A report as Markdown, for a pull request or a job's summary.

GitHub finds mentions, references and emoji after it has taken out backslashes, and leaves only code alone. So all but
plain words is written as code.
"""

import re
from collections.abc import Iterable, Iterator

from padwise.audit.finding import Finding, Location
from padwise.audit.report.results import Results
from padwise.audit.report.text import place_of, tally
from padwise.locations.reports import MARKDOWN_MARK
from padwise.wording import count, listed, printable

_ROOM_FOR_FINDINGS = 40_000  # characters. A comment on GitHub holds 65,536
_ROOM_FOR_A_LIST = 10_000
_LONGEST_TEXT = 1500
_MOST_ROWS = 3
_WORD = re.compile(r"(?<!\S)`([^`]+)`([,.;:]?)(?!\S)|\S+")
_PLAIN = re.compile(r"""[("']?[^\W_]+([-'’,.][^\W_]+)*[%)"',.;:?!]*""")
_LINKED = re.compile(r"www\.|gh-\d|[0-9a-f]{7}", re.IGNORECASE)  # an address, an issue or a commit


def as_markdown(report: Results) -> str:
    blocks = [MARKDOWN_MARK, f"## padwise: {_code(report.model)}", f"**{_prose(tally(report))}**"]
    blocks += _list(_extent(report))
    if report.findings:
        blocks += ["### Findings", *_fitting(map(_finding, report.findings), _ROOM_FOR_FINDINGS, "finding")]
    if against := report.against:
        changes = [f"{_prose(each.what)}: {' → '.join(map(_code, each.in_short))}" for each in against.changes]
        blocks += [f"### Changes from {_code(against.base)}", *(["None."] if against.is_unchanged else _list(changes))]
        blocks.append(_prose(" ".join(against.extent)))
    if stopping := report.stopping:
        figures = (f"{name.capitalize()}: {value:.1f}" for name, value in stopping.logprobs.items())
        blocks += ["### Stopping", f"This is {_prose(stopping.extent)}.", *_list(figures)]
    if report.held_back:
        lines = (f"{action.capitalize()}: {_code(targets)}" for action, targets in report.held_back_lines)
        blocks += ["### Held back", "The command tried this, to no effect.", *_list(lines)]
    if skipped := report.skipped_by_reason:
        lines = (f"{', '.join(map(_code, rules))}: {_prose(reason)}" for reason, rules in skipped.items())
        blocks += ["### Not checked", *_list(lines)]
    return "\n\n".join(blocks) + "\n"


def _extent(report: Results) -> Iterator[str]:
    if data := report.data:
        lost = "" if data.is_token_files else f", {count(data.lost_chars, 'character')} lost"
        yield f"Data: {count(data.rows, data.unit)}, {count(data.tokens, 'token')}{lost}"
    if server := report.server:
        yield f"Server: {_prose(server.title)}"
        yield from (f"{name.capitalize()}: {_prose(line)}" for name, line in server.lines)
    if compared := report.compared:
        yield f"{'Batches' if compared.batches else 'Tokenized rows'}: {compared.extent}"
        yield from (f"{name.capitalize()}: {_prose(line)}" for name, line in compared.lines)


def _finding(finding: Finding) -> str:
    places = listed(map(_code, filter(None, dict.fromkeys(map(place_of, finding.locations)))), most=3)
    heading = f"**{finding.severity.capitalize()}** `{finding.rule}`" + (f" in {places}" if places else "")
    blocks = [f"{heading}: {_prose(finding.message)}"]
    if finding.drawing:
        drawing = "\n".join(map(printable, finding.drawing))
        fence = _backticks_for(drawing, 3)
        blocks.append(f"{fence}text\n{drawing}\n{fence}")
    rows = [_row(place) for place in finding.locations if place.file and place.row][:_MOST_ROWS]
    if rows and (more := (finding.rows or 0) - len(rows)) > 0:
        rows.append(f"And {count(more, 'more row')}")
    return "\n\n".join([*blocks, *_list(rows), f"*Fix:* {_prose(finding.remedy)}"])


def _row(place: Location) -> str:
    return f"Row {place.row} of {_code(place.file or '')}" + (f": {_code(place.excerpt)}" if place.excerpt else "")


def _list(items: Iterable[str]) -> list[str]:
    """Write the items as one block, or as none if there are none. An item such as "1. a" is escaped."""
    lines = ["- " + re.sub(r"^(\d+)([.)] )", r"\1\\\2", item) for item in _fitting(items, _ROOM_FOR_A_LIST, "line")]
    return ["\n".join(lines)] if lines else []


def _fitting(texts: Iterable[str], room: int, noun: str) -> Iterator[str]:
    for index, text in enumerate(texts := list(texts)):
        if (room := room - len(text) - 3) < 0:
            yield f"And {count(len(texts) - index, f'more {noun}')}, which the text report has."
            return
        yield text


def _prose(text: str) -> str:
    return _WORD.sub(_word, _shortened(text))


def _word(match: re.Match[str]) -> str:
    if match[1]:
        return _code(match[1]) + match[2]
    if _PLAIN.fullmatch(word := match[0]) and not _LINKED.search(word):
        return word
    core = word.rstrip(",.;:") or word
    return _code(core) + word[len(core) :]


def _code(text: str) -> str:
    text = _shortened(text) or " "
    ticks = _backticks_for(text, 1)
    space = " " if text.strip() and (text[0] in "` " or text[-1] in "` ") else ""  # which Markdown takes off again
    return f"{ticks}{space}{text}{space}{ticks}"


def _backticks_for(text: str, fewest: int) -> str:
    return "`" * max([fewest, *(len(run) + 1 for run in re.findall("`+", text))])


def _shortened(text: str) -> str:
    text = printable(text)
    return text if len(text) <= _LONGEST_TEXT else f"{text[:_LONGEST_TEXT]}…"
