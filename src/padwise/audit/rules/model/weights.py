"""Rules on the embedding rows."""

from collections.abc import Iterable, Iterator

from padwise.audit.finding import Location
from padwise.audit.rules.rule import Problem, Stage, rule
from padwise.audit.rules.subject import Skip, Subject
from padwise.audit.untrained import untrained_outputs, untrained_tokens
from padwise.checkpoint.files import ADAPTER_CONFIG, CONFIG
from padwise.checkpoint.settings import config_setting
from padwise.checkpoint.stops import turn_ends
from padwise.wording import listed


def _used(subject: Subject) -> dict[int, Location]:
    """The tokens that the template or the data uses. Pad and UNK carry no meaning to be learned."""
    spec, scan = subject.spec, subject.scan_or_reason
    used = {} if isinstance(scan, str) else dict(scan.use.first_places)
    used |= {marker.id: Location(marker.sources[0]) for marker in spec.markers if marker.id is not None}
    meaningful = {token.id for role, token in spec.roles.items() if token and role not in ("pad", "unk")}
    meaningful |= {marker.id for marker in spec.markers if marker.id is not None}
    idle = {token.id for token in (spec.pad, spec.unk) if token} - meaningful
    return {token_id: where for token_id, where in used.items() if token_id not in idle}


def _named(subject: Subject, ids: Iterable[int]) -> str:
    return listed(f"{subject.checkpoint.text_of(each) or 'a spare row'} ({each})" for each in ids)


@rule("untrained-token", Stage.WEIGHTS, "warning")
def untrained_token(subject: Subject) -> Iterator[Problem]:
    """A token that the template or the data uses has a zero or untrained embedding row.

    The model cannot tell such tokens apart, and with frozen embeddings, as under LoRA, never learns to. Chat markers in
    a base model are the usual case. A row counts as untrained if it is zero, is still the mean row, is still a random
    start, or lies in a tight cluster, since rows with no gradient of their own drift together. Each limit is set
    against this model's typical rows. Where the output head is not tied, a turn end's row in it counts too.
    """
    subject.require_weights()
    adapter, used = subject.checkpoint.adapter, _used(subject)
    frozen = [each for each in used if not adapter or adapter.saves() or not adapter.trains(each)]
    ends = (
        []
        if adapter
        else [each for each in frozen if subject.checkpoint.text_of(each) in turn_ends(subject.checkpoint)]
    )
    signs = {each: f"{sign} in the output head" for each, sign in untrained_outputs(subject.checkpoint, ends).items()}
    signs |= untrained_tokens(subject.checkpoint, frozen)
    for sign in dict.fromkeys(signs.values()):
        ids = [token_id for token_id in signs if signs[token_id] == sign]
        yield Problem(
            f"The row of {'each of ' * (len(ids) > 1)}{_named(subject, ids)} {sign}. "
            "The model has learned nothing about it, and will not while the embeddings are frozen.",
            "Train these rows; `padwise add-tokens --reinit` starts them apart, and prints the PEFT setting.",
            list(dict.fromkeys(used[token_id] for token_id in ids))[:1000],
        )


@rule("tie-mismatch", Stage.WEIGHTS, "error")
def tie_mismatch(subject: Subject) -> Iterator[Problem]:
    """`config.json` says that the embeddings are tied, and the checkpoint holds a different output head.

    Loaders that trust the config, and `resize_token_embeddings`, put the input rows in the head's place, and what the
    head learned is lost. Merging an adapter that saved only one of the two is the usual cause. A T5 with
    `scale_decoder_outputs: false` is how transformers 5 saves a separate head, and is left alone.
    """
    checkpoint, embeddings = subject.checkpoint, subject.require_weights()
    saved = checkpoint.files.document(CONFIG)
    if checkpoint.model is not None:
        raise Skip("the model was not read from files")
    default = config_setting(checkpoint, "tie_word_embeddings")
    is_tied = saved.get("tie_word_embeddings", default and default.value)
    if is_tied and saved.get("scale_decoder_outputs") is not False and (head := embeddings.own_head):
        yield Problem(
            f"The config ties the output head to {embeddings.input.name}, but {head.name} differs from it. "
            "A loader that ties them discards the head.",
            "Set tie_word_embeddings to false, if the head was trained apart.",
            [Location(CONFIG, "tie_word_embeddings"), Location(head.file, head.name)],
        )


@rule("adapter-freezes-token", Stage.WEIGHTS, "warning")
def adapter_freezes_token(subject: Subject) -> Iterator[Problem]:
    """A LoRA adapter needs new or untrained rows, and neither trains nor saves them.

    LoRA leaves the embeddings frozen. The model then never learns to write its new turn end, and rows that were added
    for training are drawn afresh each time that the adapter is loaded.
    """
    checkpoint = subject.checkpoint
    if (adapter := checkpoint.adapter) is None:
        return
    base_rows, found = config_setting(checkpoint, "vocab_size"), checkpoint.embeddings
    needed = {token.id for token in checkpoint.added_tokens.values() if base_rows and token.id >= base_rows.value}
    needed |= untrained_tokens(checkpoint, _used(subject), in_base=True).keys()
    frozen = [each for each in sorted(needed) if not adapter.saves() and not adapter.trains(each)]
    if found and not found.quantised and found.own_head and not adapter.saves(head=True):
        ends = needed & {*subject.spec.effective_stop_ids, *map(checkpoint.id_of, turn_ends(checkpoint))}
        frozen = sorted({*frozen, *(each for each in ends if not adapter.trains(each, head=True))})
    if frozen:
        yield Problem(
            f"The adapter needs {_named(subject, frozen)}, which its base never learned, and neither trains nor saves "
            "their rows. The model cannot learn to read or write them.",
            f"Train with trainable_token_indices={frozen[:20]} in the LoraConfig, or with the embeddings and the head "
            "in modules_to_save.",
            [Location(ADAPTER_CONFIG, "trainable_token_indices")],
        )
    subject.require_weights()  # without them, only the new rows could be judged
