"""Draw a report for a terminal: roles, data, padding, findings with the worst first, then the safe recipe."""

import io
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate

from rich.console import Console, RenderableType
from rich.text import Text

from padwise.audit.finding import SEVERITIES, Finding, Location
from padwise.audit.measure.batch.compared import Compared
from padwise.audit.measure.release.comparison import Comparison
from padwise.audit.measure.run.layouts import LAYOUTS, LayoutResult
from padwise.audit.measure.run.run import NOT_RUN
from padwise.audit.measure.run.stopping import Stopping
from padwise.audit.report.results import DataSummary, Results
from padwise.audit.rules.subject import NO_DATA, NO_WEIGHTS
from padwise.checkpoint.spec import TokenSpec
from padwise.terminal import MAX_WIDTH, SEVERITY_STYLES, cell, grid, heading, print_trimmed
from padwise.wording import count, listed, share

_BAR_WIDTH = 30
_ROWS_WITH_EXCERPTS = 3


def as_plain_text(report: Results) -> str:
    buffer = io.StringIO()
    print_report(report, Console(file=buffer, width=MAX_WIDTH, color_system=None, force_jupyter=False))
    return buffer.getvalue()


def print_report(report: Results, console: Console) -> None:
    block = "#" if console.options.ascii_only else "█"
    architecture = report.spec.architecture
    kind = f"{architecture.name}, {architecture.kind}" if architecture.name else ""
    parts: list[RenderableType] = [Text.assemble(cell(report.model, "bold"), "  ", cell(kind, "dim"))]
    parts += _tokens(report.spec)
    if report.against:
        parts += _comparison(report.against)
    if report.data:
        parts += _data(report.data, block)
    if report.compared:
        parts += _compared(report.compared)
    if report.probe:
        parts += _probe(report.probe)
    if server := report.server:
        parts += [heading("Server", server.title), grid([(cell(name, "bold"), line) for name, line in server.lines])]
    if report.stopping:
        parts += _stopping(report.stopping)
    if report.held_back:
        lines = [(cell(action, "bold"), targets) for action, targets in report.held_back_lines]
        parts += [heading("Held back", "the command tried this, to no effect"), grid(lines)]
    if report.findings:
        parts += [heading("Findings"), *map(_finding, report.findings)]
    if report.recipe:
        parts += [heading("Safe recipe"), grid([(cell(use, "bold"), text) for use, text in report.recipe.items()])]
    print_trimmed(console, [*parts, Text(), *_verdict(report)])


def print_findings(report: Results, console: Console) -> None:
    print_trimmed(console, [*map(_finding, report.findings), _tally(report)])


def _tokens(spec: TokenSpec) -> Iterator[RenderableType]:
    facts = [f"pads on the {spec.padding_side}"]
    facts += [f"positions from {spec.position_offset}"] if spec.architecture.position_offset else []
    facts += [f"{spec.embedding_rows:,} embedding rows"] if spec.embedding_rows else []
    facts += [f"context {spec.context_length:,}"] if spec.context_length else []
    yield heading("Tokens", ", ".join(facts))

    roles = {role.replace("_", " "): token for role, token in spec.roles.items()}
    rows: list[list[Text | str]] = [
        [cell(role, "bold"), token.token, str(token.id), cell(", ".join(token.sources), "dim")]
        for role, token in roles.items()
        if token
    ]
    names = dict(zip(spec.stop_ids, spec.stop_tokens, strict=False))
    source = ", ".join(spec.sources["stop_ids"])
    if spec.architecture.generates:
        rows += [[cell("stop", "bold"), names.get(i, ""), str(i), cell(source, "dim")] for i in spec.stop_ids]
    yield grid(rows, right=[2])

    more: list[list[Text | str]] = []
    if markers := [f"{m.token} ({'text' if m.id is None else m.id})" for m in spec.markers]:
        more.append([cell("chat markers", "bold"), listed(markers, most=12)])
    if absent := [role for role, token in roles.items() if token is None and role != "decoder start"]:
        more.append([cell("not set", "dim"), cell(", ".join(absent), "dim")])
    yield grid(more)


def _comparison(comparison: Comparison) -> Iterator[RenderableType]:
    yield heading("Changes", f"none from {comparison.base}" if comparison.is_unchanged else f"from {comparison.base}")
    yield grid([(cell(each.what, "bold"), "{} -> {}".format(*each.in_short)) for each in comparison.changes])
    yield grid([[cell(line, "dim")] for line in comparison.extent])


def _data(data: DataSummary, block: str) -> Iterator[RenderableType]:
    lost = f"{count(data.lost_chars, 'character')} lost" if data.lost_chars else "no text lost"
    images = f"{count(data.images, 'image')}, " if data.images else ""
    extent = f"{count(data.rows, data.unit)}, {images}{count(data.tokens, 'token')}"
    yield heading("Data", extent if data.is_token_files else f"{extent}, {lost}")
    yield grid([(cell(name, "dim"), cell(line, "dim")) for name, line in data.read])
    if not any(data.lengths):
        return
    bins = data.histogram
    tallest = max(bins.values())
    yield grid([(span, f"{n:,}", _bar(n / tallest, block)) for span, n in bins.items()], right=[0, 1])
    lengths, running = list(data.lengths), list(accumulate(data.lengths.values()))
    median, p95 = (next(x for x, n in zip(lengths, running, strict=True) if n >= q * running[-1]) for q in (0.5, 0.95))
    yield grid(
        [[cell(f"tokens a {data.unit}: median {median:,}, 95th percentile {p95:,}, longest {lengths[-1]:,}", "dim")]]
    )
    if not data.fill:
        return

    yield heading(
        "Fill", f"the share of real tokens, in batches of {data.batch_size} and rows up to {data.max_length:,}"
    )
    yield grid([(name, share(value), _bar(value, block)) for name, value in vars(data.fill).items()], right=[1])


def _compared(compared: Compared) -> Iterator[RenderableType]:
    yield heading("Batches" if compared.batches else "Tokenized rows", compared.extent)
    yield grid([(cell(name, "bold"), line) for name, line in compared.lines])


def _bar(fraction: float, block: str) -> Text:
    return Text(block * max(round(fraction * _BAR_WIDTH), fraction > 0), style="blue")


def _probe(probe: Mapping[str, LayoutResult]) -> Iterator[RenderableType]:
    yield heading("Padding", "the largest difference from running alone, in float32")
    rows = []
    for name, result in probe.items():
        style = ".0e" if result.ok and result.max_diff else ".3g"
        difference = "" if result.max_diff is None else format(result.max_diff, style)
        verdict = cell("ok", "green") if result.ok else cell("fails" if result.error else "differs", "yellow")
        rows.append((LAYOUTS[name], difference, verdict))
    yield grid(rows, right=[1])


def _stopping(stopping: Stopping) -> Iterator[RenderableType]:
    yield heading("Stopping", stopping.extent)
    yield grid([(name, f"{value:.1f}") for name, value in stopping.logprobs.items()], right=[1])


def _finding(finding: Finding) -> RenderableType:
    places = listed(dict.fromkeys(map(place_of, finding.locations)), most=3)
    lines = [Text.assemble((finding.rule, "bold"), "  ", cell(places, "dim")), cell(finding.message)]
    lines += [cell(line, "cyan") for line in finding.drawing]
    if finding.rows is not None and any(location.file for location in finding.locations):
        lines += _rows(finding.locations, finding.rows, finding.message)
    lines.append(Text.assemble(("Fix: ", "green"), cell(finding.remedy)))
    return grid([(cell(finding.severity.ljust(7), SEVERITY_STYLES[finding.severity]), Text("\n").join(lines))])


def place_of(location: Location) -> str:
    if location.file is None and location.excerpt:  # a place in a batch
        return location.excerpt
    return ": ".join(filter(None, (location.file, location.key)))


def _rows(locations: Sequence[Location], total: int, message: str) -> Iterator[Text]:
    shown, rest = locations[:_ROWS_WITH_EXCERPTS], locations[_ROWS_WITH_EXCERPTS:]
    told = message
    has_one_file = len({location.file for location in locations}) == 1
    for location in shown:
        line = f" (line {location.line})" if location.line not in (None, location.row) else ""
        excerpt = f": {location.excerpt}" if location.excerpt and location.excerpt not in told else ""
        told += excerpt if len(excerpt) > 70 else ""  # a long reason is given once
        yield cell(f"{'' if has_one_file else f'{location.file}, '}row {location.row}{line}{excerpt}", "dim")
    if rest:
        numbers = [str(each.row) for each in rest if each.file == shown[-1].file][:8]
        more = total - len(shown) - len(numbers)
        parts = [f"{'rows' if len(numbers) > 1 else 'row'} {', '.join(numbers)}"] if numbers else []
        if more:
            parts.append(f"{more:,} more")
        yield cell(f"also {' and '.join(parts)}", "dim")


def _verdict(report: Results) -> Iterator[Text]:
    by_reason = report.skipped_by_reason
    for reason, rules in by_reason.items():
        if reason not in (NO_DATA, NOT_RUN) and not (reason == NO_WEIGHTS and NOT_RUN in by_reason):
            yield cell(f"Skipped ({reason}): {', '.join(rules)}", "dim")
    hints = {NO_DATA: "DATA files to see what they lose", NOT_RUN: "--run to test the model itself"}
    if further := [hint for reason, hint in hints.items() if reason in by_reason]:
        yield cell(f"Add {', and '.join(further)}.", "dim")

    if repairable := {finding.rule: None for finding in report.findings if finding.fix == "safe"}:
        command = "padwise fix --against BASE" if report.against else "padwise fix"
        yield cell(f"`{command}` repairs {listed(repairable)}.", "dim")

    yield _tally(report)


def _tally(report: Results) -> Text:
    line = cell(tally(report), "bold red" if not report.ok else "bold green" if report.complete else "bold yellow")
    line.no_wrap = True  # so that `tail -1` shows all of it
    return line


def tally(report: Results) -> str:
    counts = Counter(finding.severity for finding in report.findings)
    found = [count(counts[severity], severity) for severity in SEVERITIES if counts[severity]]
    if report.complete:
        verdict = ", ".join(["No errors", *found] if report.ok else found) + "."
    else:
        verdict = "The check is incomplete" + (f", and found {listed(found)}." if found else ".")
    unchecked = dict.fromkeys(finding.unchecked for finding in report.findings if finding.unchecked)
    return f"{verdict} Left unchecked: {'; '.join(unchecked)}." if unchecked else verdict
