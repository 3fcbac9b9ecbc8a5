"""Rules on a pretraining corpus that is stored as ids."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence

from padwise.audit.finding import Location
from padwise.audit.measure.corpus.corpus import FileScan
from padwise.audit.measure.corpus.part_scan import Kind, Spot
from padwise.audit.measure.corpus.passes import LONG_RUN
from padwise.audit.measure.evidence import MAX_LOCATIONS, Evidence
from padwise.audit.rules.rule import Problem, Stage, rule
from padwise.audit.rules.subject import Skip, Subject
from padwise.wording import count, listed

_AGAIN = "Tokenize these files again"
_LONGEST_DOCUMENT = 2**22  # tokens, or about thirty novels
_LONGEST_ONLY_DOCUMENT = 2**13  # of a file
_ORDINARY = 2**12  # tokens, in a document that is not suspect however short the others are


def _places(spots: Iterable[tuple[FileScan, Spot | None]], total: int | None = None) -> Evidence:
    locations = [
        Location(scan.file.file.name, None, spot.document + 1, None, f"at token {spot.offset:,}: {spot.excerpt}")
        for scan, spot in spots
        if spot
    ]
    return Evidence(len(locations) if total is None else total, locations[:MAX_LOCATIONS])


def _found(scans: Sequence[FileScan], kind: Kind) -> Evidence:
    spots = ((scan, spot) for scan in scans for spot in scan.spots[kind].first)
    return _places(spots, sum(scan.spots[kind].count for scan in scans))


def _named(subject: Subject, token: int) -> str:
    is_known = 0 <= token < subject.corpus.markers.vocabulary
    return f"{subject.backend.id_to_token(token)} ({token})" if is_known else str(token)


def _commonest(subject: Subject, scans: Sequence[FileScan], kind: Kind) -> str:
    ids = sum((scan.spots[kind].ids for scan in scans), Counter[int]())
    return listed([_named(subject, token) for token, _ in ids.most_common()], most=3)


def _is_foreign(scan: FileScan) -> bool:
    return scan.spots[Kind.FOREIGN].count > scan.windows / 2


def _is_wrapped(scan: FileScan) -> bool:
    return bool(scan.spots[Kind.WRAPPED].count)


def _is_misindexed(scan: FileScan) -> bool:
    """Say whether about as many separators stand inside the indexed documents as are missing at their ends."""
    missing = sum(scan.spots[kind].count for kind in (Kind.NO_SEPARATOR, Kind.ONLY_BOS, Kind.OTHER_SEPARATOR))
    return missing > 0 and missing / 2 <= scan.spots[Kind.INNER_SEPARATOR].count <= 2 * missing


def _with_documents(subject: Subject, such_that: Callable[[FileScan], object] = lambda _: True) -> list[FileScan]:
    """Return the files whose separators can be judged: another rule explains what is wrong with the others'."""
    files = subject.corpus.files
    if not subject.spec.architecture.is_causal_lm and subject.checkpoint.config is not None:
        raise Skip("the model is no decoder")
    if not subject.corpus.markers.separators and subject.corpus.markers.bos is None:
        raise Skip("the tokenizer has no EOS")
    return [
        each
        for each in files
        if not (_is_wrapped(each) or _is_foreign(each) or _is_misindexed(each)) and such_that(each)
    ]


def _separator(subject: Subject) -> str:
    markers = subject.corpus.markers
    return _named(subject, (*markers.separators, markers.bos or 0)[0])


def _is_spelled(scan: FileScan) -> bool:
    """Say whether the separator is text in this file. A text that quotes it now and then is not meant."""
    return scan.spots[Kind.SPELLED_SEPARATOR].count > 0 and scan.separators <= scan.spots[Kind.NO_SEPARATOR].count


def _has_only_others(scan: FileScan) -> bool:
    """Say whether a file without an index has another special token far more often than a separator."""
    return scan.spots[Kind.OTHER_SPECIAL].count > 10 * (scan.separators + scan.bos)


@rule("separator-missing", Stage.TOKEN_FILES, "error", "warning")
def separator_missing(subject: Subject) -> Iterator[Problem]:
    """Documents have no EOS between them.

    The model learns that one text runs on into an unrelated one, and never learns to stop. A trainer that finds
    documents by their EOS also lets them attend to each other. The separator may stand after each document or before
    it. It is a warning where only a BOS parts the documents, and where a file without an index has a stretch far longer
    than its other documents.
    """
    scans = _with_documents(subject, lambda scan: not _is_spelled(scan) and not _has_only_others(scan))
    separator = _separator(subject)
    remedy = f"{_AGAIN} with {separator} after each document, as Megatron's --append-eod does."
    if found := _found(scans, Kind.NO_SEPARATOR):
        yield Problem(
            f"There is no {separator} at the end of {count(found.rows, 'document')} of the index.", remedy, found
        )
    unindexed = [(scan, *scan.longest) for scan in scans if scan.file.index is None and scan.longest]
    if bare := [(scan, spot) for scan, _, spot in unindexed if not scan.separators and not scan.bos]:
        message = f"There is no {separator} in {count(len(bare), 'file')}, so nothing parts the documents."
        yield Problem(message, f"{remedy} If each file is one text, ignore this rule.", _places(bare))
    if subject.corpus.markers.separators and (found := _found(scans, Kind.ONLY_BOS)):
        message = (
            f"Only the next BOS, and no {separator}, ends {count(found.rows, 'document')}. That teaches no stopping."
        )
        yield Problem(message, remedy, found, "warning")
    median = subject.corpus.median_length
    if long := [each for each in unindexed if (each[0].separators or each[0].bos) and _is_too_long(*each[:2], median)]:
        message = f"Up to {max(length for _, length, _ in long):,} tokens pass without {separator}."
        remedy = "See whether that is one text. If not, a source was written without separators."
        yield Problem(message, remedy, _places((scan, spot) for scan, _, spot in long), "warning")


def _is_too_long(scan: FileScan, length: int, median: int) -> bool:
    median = max(median, scan.median_length if scan.documents > 2 else 0)  # A file of books may stand among posts.
    is_whole_file = scan.documents == 1 and length > _LONGEST_ONLY_DOCUMENT
    return is_whole_file or length > _LONGEST_DOCUMENT or length > max(100 * median, scan.file.tokens / 20, _ORDINARY)


@rule("separator-wrong", Stage.TOKEN_FILES, "error")
def separator_wrong(subject: Subject) -> Iterator[Problem]:
    """Documents end with another token than the EOS, or with the EOS spelled as text.

    The model learns to end a text with tokens on which generation does not stop. The usual causes are the pad, an id
    that was written into the script for another model, and a tokenizer that was told to encode special tokens as text.
    """
    scans, separator = _with_documents(subject), _separator(subject)
    remedy = (
        f"{_AGAIN} with the id of {separator} after each document. If the other token is meant, make it the model's "
        "EOS."
    )
    for kind, among in ((Kind.OTHER_SEPARATOR, scans), (Kind.OTHER_SPECIAL, list(filter(_has_only_others, scans)))):
        if found := _found(among, kind):
            message = (
                f"{count(found.rows, 'document')} end with {_commonest(subject, among, kind)}, and not with "
                f"{separator}."
            )
            yield Problem(message, remedy, found)
    if found := _found(list(filter(_is_spelled, scans)), Kind.SPELLED_SEPARATOR):
        message = f"The separator {separator} is spelled in pieces of text, in {count(found.rows, 'sampled window')}."
        yield Problem(message, f"{_AGAIN}, and append the separator's id in place of its text.", found)


@rule("double-eos", Stage.TOKEN_FILES, "warning")
def double_eos(subject: Subject) -> Iterator[Problem]:
    """Two separators stand in a row.

    Both the tokenizer and the script have added one, or a document is empty. The model learns that a text often ends at
    once.
    """
    if found := _found(_with_documents(subject), Kind.DOUBLE_SEPARATOR):
        message = f"The separator {_separator(subject)} is doubled in {count(found.rows, 'place')}."
        yield Problem(message, "Add the EOS in one place only, and leave out empty documents.", found)


@rule("bos-lost", Stage.TOKEN_FILES, "warning")
def bos_lost(subject: Subject) -> Iterator[Problem]:
    """Documents lack the BOS that the tokenizer puts before every prompt, or that the other documents have.

    The model is then prompted in a way that it was not trained in. datatrove's `eos_token` drops the BOS, since it
    replaces the tokenizer's post-processor.
    """
    scans, markers = _with_documents(subject), subject.corpus.markers
    found = _found(scans, Kind.NO_BOS)
    if found and markers.bos is not None and (markers.adds_bos or sum(scan.bos for scan in scans) >= found.rows):
        whose = "the tokenizer puts before each text" if markers.adds_bos else "the others have"
        message = (
            f"The BOS {_named(subject, markers.bos)}, which {whose}, is missing in {count(found.rows, 'document')}."
        )
        yield Problem(message, f"{_AGAIN} with one BOS before each document.", found)


@rule("double-bos", Stage.TOKEN_FILES, "error")
def double_bos(subject: Subject) -> Iterator[Problem]:
    """A document starts with two BOS tokens.

    Both the tokenizer and the script have added one. Prompts will have only one.
    """
    if found := _found(_with_documents(subject), Kind.DOUBLE_BOS):
        message = (
            f"The BOS {_commonest(subject, subject.corpus.files, Kind.DOUBLE_BOS)} is doubled in "
            f"{count(found.rows, 'place')}."
        )
        yield Problem(message, f"{_AGAIN} with add_special_tokens=False, or without adding a BOS.", found)
    if found := _found(_with_documents(subject), Kind.SPELLED_BOS):
        message = f"The BOS is followed by its own spelling as text, in {count(found.rows, 'sampled document')}."
        yield Problem(message, f"{_AGAIN} without the BOS in their text.", found)


@rule("id-out-of-range", Stage.TOKEN_FILES, "error")
def id_out_of_range(subject: Subject) -> Iterator[Problem]:
    """A token file has ids that are negative, or that have no token or no embedding row.

    The run will crash when it reaches one, which may be days in, or will train a row that no text can produce.
    """
    scans = [scan for scan in subject.corpus.files if not _is_wrapped(scan)]
    if found := _found(scans, Kind.OUT_OF_RANGE):
        ids, highest = _commonest(subject, scans, Kind.OUT_OF_RANGE), subject.corpus.markers.vocabulary - 1
        remedy = f"{_AGAIN} with this model's tokenizer. If their ids were read at the wrong width, give --data-format."
        yield Problem(f"Ids lie outside 0 to {highest:,} in {count(found.rows, 'place')}: {ids}.", remedy, found)


@rule("ids-wrapped", Stage.TOKEN_FILES, "error")
def ids_wrapped(subject: Subject) -> Iterator[Problem]:
    """Ids were stored in 16 bits, which the vocabulary does not fit.

    numpy's cast keeps an id's lower bits without an error. Rare words and the special tokens, which mostly come last,
    turn into other tokens, while most of the text still looks right.
    """
    if found := _found(subject.corpus.files, Kind.WRAPPED):
        message = (
            f"The vocabulary has {subject.corpus.markers.vocabulary:,} tokens, and these ids fit in 16 bits. Higher "
            "ones have "
            "wrapped round, the separator too if it is one; or the files are from another tokenizer, with fewer tokens."
        )
        yield Problem(message, f"{_AGAIN} with this model's tokenizer, and store them as uint32.", found)


@rule("other-tokenizer", Stage.TOKEN_FILES, "error", "warning")
def other_tokenizer(subject: Subject) -> Iterator[Problem]:
    """The ids were made by another tokenizer.

    Each id then stands for an unrelated token, and nothing fails. padwise decodes windows of each file and encodes them
    again, which gives a tokenizer's own ids back. It is a warning if that fails for only some of the windows.
    """
    scans = [scan for scan in subject.corpus.files if not _is_wrapped(scan)]
    some = [
        scan for scan in scans if not _is_foreign(scan) and scan.spots[Kind.FOREIGN].count > max(scan.windows / 20, 1)
    ]
    for among, is_certain in ((list(filter(_is_foreign, scans)), True), (some, False)):
        if found := _found(among, Kind.FOREIGN):
            windows = count(sum(scan.windows for scan in among), "sampled window")
            message = f"{found.rows:,} of {windows} get other ids when they are decoded and encoded again."
            remedy = (
                f"Read the excerpts. If they are no text, another tokenizer made these ids. {_AGAIN} with this one."
            )
            yield Problem(message, remedy, found, "error" if is_certain else "warning")


@rule("token-run", Stage.TOKEN_FILES, "warning")
def token_run(subject: Subject) -> Iterator[Problem]:
    """One token is repeated 128 times or more in a row.

    That is padding, a part of the file that was never written, or a broken page. Such runs waste compute, and can make
    the loss spike.
    """
    scans = subject.corpus.files
    if found := _found(scans, Kind.RUN):
        message = (
            f"One token stands {LONG_RUN} times or more in a row, in {count(found.rows, 'place')}: "
            f"{_commonest(subject, scans, Kind.RUN)}."
        )
        yield Problem(message, "Leave out such documents and any padding, or write the file again.", found)


@rule("index-disagrees", Stage.TOKEN_FILES, "error", "warning")
def index_disagrees(subject: Subject) -> Iterator[Problem]:
    """A token file's index does not describe its ids.

    The trainer reads documents by the index, so it gets them cut in the wrong places, or never reads the file's end. It
    is a warning where a document has a separator inside it, as one does whose text quotes the EOS.
    """
    remedy = "Write the index again with its file, and count each document's separator in its length."
    for scan in subject.corpus.files:
        if scan.file.index and scan.index_fault:
            where = [Location(scan.file.index.file.name)]
            yield Problem(
                f"The index {scan.index_fault}. The documents from there on were not compared with it.", remedy, where
            )
        elif scan.indexed_tokens is not None and scan.indexed_tokens < scan.file.tokens:
            message = (
                f"The index's lengths add up to {scan.indexed_tokens:,} tokens, and the file has {scan.file.tokens:,}."
            )
            yield Problem(message, remedy, _places([(scan, scan.tail)]))
    if found := _found(list(filter(_is_misindexed, subject.corpus.files)), Kind.INNER_SEPARATOR):
        yield Problem(
            f"The index ends its documents in other places than {count(found.rows, 'separator')} do.", remedy, found
        )
    if subject.spec.architecture.is_causal_lm:  # In a chat, the EOS may end each turn.
        scans = _with_documents(subject, lambda scan: scan.spots[Kind.INNER_SEPARATOR].count < scan.documents / 2)
        if found := _found(scans, Kind.INNER_SEPARATOR):
            message = f"A separator stands inside a document of the index, in {count(found.rows, 'place')}."
            yield Problem(
                message,
                "If the texts quote the EOS, encode it as text there. Otherwise write the index again.",
                found,
                "warning",
            )


@rule("file-cut-short", Stage.TOKEN_FILES, "error", "warning", "note")
def file_cut_short(subject: Subject) -> Iterator[Problem]:
    """A token file is empty, ends inside an id, or has fewer tokens than its header or its index says.

    The job that wrote or copied it did not finish. It is a warning if the only sign is that its last document has no
    separator, and a note if it is also the largest file and has a round number of tokens: both a writer of shards and
    an interrupted copy stop at such a size. Full shards of one size may end so, and so may a file that puts the
    separator before each document.
    """
    remedy, files = "Write or copy the file again.", subject.corpus.files
    largest = max((scan.file.tokens for scan in files), default=0)
    is_shard_size = sum(scan.file.tokens == largest for scan in files) > 1
    is_round = largest % 1000 == 0 or largest % 1024 == 0
    is_one_stream_that_leads = (is_shard_size or is_round) and any(scan.starts_with_separator for scan in files[:1])
    unended, cut_to_size = list[FileScan](), list[FileScan]()
    for scan in files:
        file, where = scan.file, _places([(scan, scan.tail)])
        stated = max(file.stated_tokens or 0, scan.indexed_tokens or 0)
        if not file.tokens:
            yield Problem("The file has no tokens.", remedy, [Location(file.file.name)])
        elif file.stray_bytes or file.tokens < stated:
            lack = (
                f"has {file.tokens:,} of the {stated:,} tokens that it should"
                if file.tokens < stated
                else "ends inside an id"
            )
            yield Problem(f"The file {lack}.", remedy, where)
        elif file.index is None and file.stated_tokens is None and scan.unended and scan.separators:
            leads, is_full = scan.starts_with_separator or is_one_stream_that_leads, file.tokens == largest
            if not (leads or (is_full and is_shard_size) or _is_wrapped(scan) or _is_foreign(scan)):
                (cut_to_size if is_full and is_round else unended).append(scan)
    remedy += " If one stream was split there on purpose, ignore this rule."
    if unended:
        message = f"The last document of {count(len(unended), 'file')} has no separator, so it may be cut short."
        yield Problem(message, remedy, _places((scan, scan.tail) for scan in unended), "warning")
    for scan in cut_to_size:
        message = f"The file ends inside a document, at a round size of {scan.file.tokens:,} tokens."
        yield Problem(message, remedy, _places([(scan, scan.tail)]), "note")
