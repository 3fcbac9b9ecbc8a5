"""Rules on a batch of speech: its transcripts as labels, and the padding of its sound."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from numpy.typing import NDArray

from padwise.audit.measure.batch.parsed_batch import among, shifted
from padwise.audit.measure.batch.places import Places
from padwise.audit.measure.batch.speech import PaddingEffect, Speech
from padwise.audit.rules.rule import Problem, Stage, rule
from padwise.audit.rules.subject import Skip, Subject
from padwise.batch_keys import IGNORE_INDEX
from padwise.checkpoint.heads import class_name, is_ctc
from padwise.checkpoint.settings import config_value, generation_setting, ids_in
from padwise.records.unpacking import Flags
from padwise.wording import listed

_MOST_UNKNOWN = 0.01  # of the labels
_MASK_BY_LENGTH = "Set the labels to -100 wherever the tokenizer's attention_mask is 0, and nowhere else."


def _speech(subject: Subject) -> Speech:
    assert subject.batch.speech is not None
    return subject.batch.speech


def _has_decoder(subject: Subject) -> bool:
    return subject.spec.architecture.kind == "encoder-decoder"


def _is_ctc(subject: Subject) -> bool:
    return not _has_decoder(subject) and is_ctc(subject.checkpoint)


def _transcripts(subject: Subject, *, applies: bool = True) -> NDArray[np.int64]:
    """Return the labels, or no rows if they are no transcripts or the rule does not apply to this kind of model."""
    labels, has_text = subject.batch.labels, _has_decoder(subject) or _is_ctc(subject)
    return labels if applies and has_text and labels is not None else np.zeros((0, 1), np.int64)


def _rows(subject: Subject, rows: Flags | list[int]) -> Places:
    flags = np.zeros(subject.batch.ids.shape, bool)
    flags[rows, 0] = True
    return Places(flags, _speech(subject).key)


def _first_column(labels: NDArray[np.int64]) -> Flags:
    return np.broadcast_to(np.arange(labels.shape[1]) == 0, labels.shape)


@rule("double-bos", Stage.SPEECH, "error")
def start_token_twice(subject: Subject) -> Iterator[Problem]:
    """A transcript's labels begin with the decoder's start token, which the model puts before them itself.

    The decoder is then trained on two start tokens, and generates from one. Whisper tells a sound's language by what
    follows the first, and so unlearns that.
    """
    labels, start = _transcripts(subject, applies=_has_decoder(subject)), subject.spec.decoder_start
    if not len(labels) or start is None or (subject.spec.eos and start.id == subject.spec.eos.id):
        return
    if (inputs := subject.batch.others.get("decoder_input_ids")) is not None:
        if (rows := (inputs[:, :2] == start.id).sum(1) == 2).any() and start.id not in subject.batch.roles.pads:
            message = f"The decoder's inputs start with {start.token} twice."
            yield Problem(message, "Cut the first column off the labels before you shift them.", _rows(subject, rows))
    elif (found := _first_column(labels) & (labels == start.id)).any():
        yield Problem(
            f"The labels start with {start.token}, and the model puts that before them again as its decoder's start.",
            "Cut the first column off the labels where it equals config.decoder_start_token_id.",
            Places(found, "labels"),
        )


@rule("labels-misaligned", Stage.SPEECH, "error")
def decoder_inputs_misaligned(subject: Subject) -> Iterator[Problem]:
    """A speech decoder's inputs are not its labels moved one column to the right, or the labels start with pads.

    The model does not shift labels that come with `decoder_input_ids`. If the two are equal, it learns to copy. Without
    `decoder_input_ids`, it reads a pad for each -100 before a transcript.
    """
    labels = _transcripts(subject, applies=_has_decoder(subject))
    inputs, trained = subject.batch.others.get("decoder_input_ids"), labels != IGNORE_INDEX
    if inputs is None and (found := trained & ~shifted(trained) & ~_first_column(labels)).any():
        message = "A label follows -100, so the decoder reads pads in place of the tokens before it."
        yield Problem(message, "Pad the labels on the right, or pass decoder_input_ids too.", Places(found, "labels"))
    elif inputs is not None and inputs.shape == labels.shape:
        found = trained & np.roll(trained, -1, 1) & (np.roll(inputs, -1, 1) != labels)
        if (found := found & ~_first_column(labels)[:, ::-1]).any():
            remedy = "Pass ids[:, :-1] as decoder_input_ids and ids[:, 1:] as labels, or pass only the labels."
            yield Problem("A label is not the decoder's next input.", remedy, Places(found, "labels"))


@rule("special-tokens-differ", Stage.SPEECH, "error", "warning")
def opening_differs(subject: Subject) -> Iterator[Problem]:
    """A transcript does not open as the tokenizer's frame does, or as `generate` will.

    Whisper's decoder is told the language, the task and whether to write timestamps by the tokens after its start. It
    is an error if the frame's tokens are missing, doubled or out of order. It is a warning if a multilingual model is
    trained with no language, since `generate` always gives it one, or with another than the generation config
    names.
    """
    batch, start = subject.batch, subject.spec.decoder_start
    labels = _transcripts(subject, applies=_has_decoder(subject))
    if not len(labels) or start is None:
        return
    frame = subject.frame.prefix[1:] if subject.frame.prefix[:1] == [start.id] else []
    languages = _setting(subject, "lang_to_id") if _setting(subject, "is_multilingual") else None
    timestamps_from = max(ids_in(generation_setting(subject.checkpoint, "no_timestamps_token_id")), default=np.inf)
    asked = _asked_for(subject) if languages else []
    faults: dict[tuple[str, str, bool], list[int]] = {}
    for row, ids in enumerate(batch.others.get("decoder_input_ids", labels).tolist()):
        text = ids[len(ids) - ids[::-1].index(start.id) :] if start.id in ids else ids  # after any earlier text
        size = next(
            (at for at, each in enumerate(text) if each not in batch.roles.special - batch.roles.ends), len(text)
        )
        opening = text[:size]
        has_timestamp = any(each > timestamps_from for each in text[: size + 1])
        is_in_order = [each for each in opening if each in frame] == [each for each in frame if each in opening]
        if len(set(opening)) < size or len(opening) + has_timestamp < len(frame) or not is_in_order:
            found, wanted = (listed(map(str, map(subject.checkpoint.text_of, each))) for each in (opening, frame))
            message = f"A transcript opens with {found or 'no special token'}, and the tokenizer's frame with {wanted}."
            faults.setdefault((message, "Encode each transcript with the tokenizer, as it stands.", True), []).append(
                row
            )
        elif isinstance(languages, dict) and set(languages.values()).isdisjoint(opening) and text:
            message = "A transcript names no language and no task, and `generate` will start this model with both."
            remedy = "Load the processor with language= and task=, or call tokenizer.set_prefix_tokens for each row."
            faults.setdefault((message, remedy, False), []).append(row)
        elif other := next((each for each in asked if each not in opening), None):
            message = f"`generate` will start with {subject.checkpoint.text_of(other)}, and a transcript does not."
            remedy = "Give the processor and the generation config the same language and task."
            faults.setdefault((message, remedy, False), []).append(row)
        elif timestamps_from in opening and max(text) > timestamps_from:
            message = "A transcript has timestamps, after the token that tells the model to write none."
            faults.setdefault((message, "Load the tokenizer with predict_timestamps=True.", True), []).append(row)
    for (message, remedy, is_error), rows in faults.items():
        yield Problem(message, remedy, Places(_rows(subject, rows).flags, "labels"), None if is_error else "warning")


def _asked_for(subject: Subject) -> list[int]:
    """Return the ids of the language and the task that the generation config names."""
    from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

    language, task = (str(_setting(subject, key)).lower().strip("<|>") for key in ("language", "task"))
    ids = (subject.checkpoint.id_of(f"<|{each}|>") for each in (TO_LANGUAGE_CODE.get(language, language), task))
    return [each for each in ids if each is not None]


def _setting(subject: Subject, key: str) -> object:
    return (setting := generation_setting(subject.checkpoint, key)) and setting.value


@rule("eos-not-trained", Stage.SPEECH, "error")
def transcript_has_no_ending(subject: Subject) -> Iterator[Problem]:
    """A transcript's last label is not the EOS, so the decoder does not learn to stop.

    Whisper's pad is its EOS, so a collator that masks labels by the pad's id hides every ending.
    """
    labels = _transcripts(subject, applies=_has_decoder(subject))
    trained = labels != IGNORE_INDEX
    has_ending = (trained & among(labels, subject.batch.roles.ends)).any(1, keepdims=True)
    is_cut = trained.sum(1, keepdims=True) >= (config_value(subject.checkpoint, "max_target_positions") or np.inf) - 1
    if (found := trained & (trained[:, ::-1].cumsum(1)[:, ::-1] == 1) & ~has_ending & ~is_cut).any():
        message = "A transcript's labels have no EOS, so the model will not learn to stop."
        yield Problem(message, f"Keep the EOS that the tokenizer adds. {_MASK_BY_LENGTH}", Places(found, "labels"))


@rule("no-supervised-tokens", Stage.SPEECH, "error")
def no_transcript(subject: Subject) -> Iterator[Problem]:
    """Every label of a batch of speech is -100, so it teaches nothing.

    A single empty transcript may be meant, for a sound with no words.
    """
    if len(labels := _transcripts(subject)) and (labels == IGNORE_INDEX).all():
        yield Problem("No token of this batch is trained.", _MASK_BY_LENGTH, Places(_first_column(labels), "labels"))


@rule("pad-trained", Stage.SPEECH, "error")
def pad_in_transcript(subject: Subject) -> Iterator[Problem]:
    """A transcript's labels hold pads, or under CTC the blank.

    A decoder then spends its loss on pads. Under CTC, the blank is `config.pad_token_id`, and a label that equals it
    makes the loss meaningless.
    """
    labels, roles = _transcripts(subject), subject.batch.roles
    found = among(labels, roles.pads)
    if _has_decoder(subject):  # One pad may be the EOS.
        found &= ~among(labels, roles.ends) | shifted(among(labels, roles.ends))
    if found.any():
        what = "CTC's blank, or the pad, which no transcript may hold" if _is_ctc(subject) else "pads"
        yield Problem(f"The labels hold {what}.", _MASK_BY_LENGTH, Places(found, "labels"))


@rule("ids-disagree", Stage.SPEECH, "error")
def blank_is_not_the_pad(subject: Subject) -> Iterator[Problem]:
    """Under CTC, the model's blank is not the tokenizer's pad.

    The loss takes `config.pad_token_id` for the blank, and the tokenizer drops its own pad when it decodes. A
    transcript then has a letter wherever the model meant none.
    """
    blank, pad = subject.spec.architecture.config_pad_id, subject.spec.pad
    if _is_ctc(subject) and pad and blank != pad.id:
        yield Problem(
            f"The model's blank is {blank}, and the tokenizer's is {pad.token} ({pad.id}).",
            "Load the model with pad_token_id=tokenizer.pad_token_id.",
            _rows(subject, np.ones(len(subject.batch.ids), bool)),
        )


@rule("id-out-of-range", Stage.SPEECH, "error")
def label_out_of_range(subject: Subject) -> Iterator[Problem]:
    """A transcript has a label for which the model has no output.

    The vocabulary was built or extended for the data, and the model was loaded with its old size.
    """
    labels, size = _transcripts(subject), config_value(subject.checkpoint, "vocab_size")
    lowest = -np.inf if _is_ctc(subject) else 0  # CTC leaves any negative label out.
    if size and (found := (labels >= size) | ((labels < lowest) & (labels != IGNORE_INDEX))).any():
        remedy = "Load the model with vocab_size=len(tokenizer), and pad the labels with -100."
        yield Problem(f"A label is outside 0 to {size - 1}.", remedy, Places(found, "labels"))


@rule("unk-in-data", Stage.SPEECH, "warning", "error")
def unknown_in_transcript(subject: Subject) -> Iterator[Problem]:
    """A transcript has UNK in place of some of its text, which the model is then trained to write.

    A CTC vocabulary has only the letters of one case, and no punctuation. It is an error above 1% of the labels.
    """
    labels, roles = _transcripts(subject), subject.batch.roles
    if (found := among(labels, roles.unknown - roles.ends - roles.pads)).any():
        yield Problem(
            "The labels hold UNK, so the model learns to write that in place of the text.",
            "Bring the transcripts to the vocabulary's letters and case, or build the vocabulary from them.",
            Places(found, "labels"),
            "error" if found.sum() > _MOST_UNKNOWN * (labels != IGNORE_INDEX).sum() else None,
        )


@rule("over-length", Stage.SPEECH, "error")
def transcript_outlasts_sound(subject: Subject) -> Iterator[Problem]:
    """A transcript has more labels than the decoder has positions, or under CTC than its sound has frames.

    A decoder crashes on it. Under CTC no alignment exists, so the row's loss is infinite, or zero under
    `ctc_zero_infinity`. The sound was cut, or has another sampling rate than the model's.
    """
    speech, labels = _speech(subject), _transcripts(subject)
    if not len(labels):
        return
    if _has_decoder(subject):
        limit = config_value(subject.checkpoint, "max_target_positions") or np.inf
        if (rows := (labels != IGNORE_INDEX).sum(1) > limit).any():
            message = f"A transcript is longer than the decoder's {limit} positions."
            yield Problem(message, "Drop these rows, or split their sound.", _rows(subject, rows))
        return
    frames = _output_frames(subject, np.array(speech.masked_lengths or [speech.frames] * len(labels)))
    is_letter = (labels >= 0) & ~among(labels, subject.batch.roles.pads)
    repeats = ((labels[:, 1:] == labels[:, :-1]) & is_letter[:, 1:]).sum(1)  # A blank must part each pair.
    if (rows := is_letter.sum(1) + repeats > frames).any():
        remedy = "Do not truncate the sound, resample it to the model's rate, or drop these rows."
        yield Problem("A transcript is longer than its sound has frames.", remedy, _rows(subject, rows))


def _output_frames(subject: Subject, frames: NDArray[np.int64]) -> NDArray[np.int64]:
    """Follow the sounds' lengths through the model's convolutions and its adapter."""
    setting = partial(config_value, subject.checkpoint)
    if setting("conv_stride") is None and setting("add_adapter") is None:
        raise Skip("the config does not say how many frames the model makes of a sound")
    for kernel, stride in zip(setting("conv_kernel") or (), setting("conv_stride") or (), strict=False):
        frames = (frames - kernel) // stride + 1
    for _ in range(setting("num_adapter_layers") if setting("add_adapter") else 0):
        frames = (frames - 1) // setting("adapter_stride") + 1
    return frames


@rule("padding-changes-output", Stage.SPEECH, "error", "warning")
def padded_sound_differs(subject: Subject) -> Iterator[Problem]:
    """A sound gets another result with its padding than without.

    padwise runs the most padded sound both ways. It is an error if a mask would cure that. It is a warning if no mask
    would, as in models that normalise over time, such as wav2vec2-base.

    Whisper always takes 30 seconds, so its padding is part of its input. It is a warning if that padding is zeros in
    the spectrogram, which is not how the feature extractor writes silence.
    """
    speech = _speech(subject)
    if config_value(subject.checkpoint, "num_mel_bins") and speech.axis == 2:
        if (rows := np.array(speech.ends_in_zeros) & (np.array(speech.lengths) < speech.frames)).any():
            message = "A spectrogram is filled up with zeros, which the model does not take for silence."
            remedy = "Let the feature extractor pad the sound itself, with its default padding='max_length'."
            yield Problem(message, remedy, _rows(subject, rows), "warning")
    elif isinstance(effect := speech.padding, PaddingEffect):
        if effect.differs and not effect.differs_under_mask:
            message = "The most padded sound gets another result than alone, since no mask covers its padding."
            remedy = "Pass the attention_mask that the feature extractor gives with return_attention_mask=True."
            yield Problem(message, remedy, _rows(subject, [effect.row]))
        elif effect.differs:
            message = "The most padded sound gets another result than alone, with a mask or without."
            remedy = "Batch sounds of similar length, and evaluate one at a time."
            yield Problem(message, remedy, _rows(subject, [effect.row]), "warning")
    elif effect and speech.is_padded:
        if speech.masked_lengths is None and config_value(subject.checkpoint, "feat_extract_norm") == "layer":
            remedy = "Pass the attention_mask that the feature extractor gives with return_attention_mask=True."
            yield Problem(
                "Padded sound comes with no mask.", remedy, _rows(subject, np.array(speech.lengths) < speech.frames)
            )
        raise Skip(effect)


@rule("unchecked-labels", Stage.SPEECH, "error")
def transcripts_unseen(subject: Subject) -> Iterator[Problem]:
    """A speech model is trained on transcripts that padwise could not see.

    They reach the model under no known name, and the loss is not a cross-entropy whose gradient would show them. Or
    the model has no decoder, and neither its class nor its tokenizer says that its labels are CTC's.
    """
    batch, writes_text = subject.batch, _has_decoder(subject) or _is_ctc(subject)
    if batch.labels is not None and not writes_text and "Classification" not in class_name(subject.checkpoint):
        yield Problem(
            "The batches have a row of labels for each sound, and padwise cannot tell what this model makes of them.",
            "For CTC, pass the loaded model and its tokenizer. Ignore this rule to pass on what was checked.",
            _rows(subject, np.ones(len(batch.ids), bool)),
            unchecked="the labels",
        )
    elif batch.labels is None and batch.observed.is_recorded and batch.is_trained and writes_text:
        yield Problem(
            "The batches have no labels, and the loss did not show which tokens it trains.",
            "Give one batch with its labels to padwise.check_batch. Ignore this rule to pass on what was checked.",
            _rows(subject, np.ones(len(batch.ids), bool)),
            unchecked="the labels",
        )
