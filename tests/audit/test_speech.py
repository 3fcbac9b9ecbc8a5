"""Batches of speech: Whisper's labels, CTC's labels, and padded sound."""

import json
import sys

import numpy as np
import pytest
import torch
import transformers as hf
from dry_runs import needs_linux, serious
from tiny import training_arguments

from padwise import BatchError, CheckCallback, check_batch, check_trainer
from padwise.audit.rules.registry import RULES
from padwise.audit.rules.rule import Stage

WHISPER, WAV2VEC = "openai/whisper-tiny", "facebook/wav2vec2-base-960h"
TEXTS = ["HELLO THERE", "THE RAIN FELL ALL NIGHT"]
SOUNDS = [np.random.default_rng(0).normal(size=length).astype(np.float32) for length in (9000, 16000)]


def found(batch, model, **options):
    return [(each.rule, each.severity) for each in check_batch(batch, model, **options).findings]


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whisper")
    sizes = {
        f"{side}_{name}": 2 for side in ("encoder", "decoder") for name in ("layers", "attention_heads", "ffn_dim")
    }
    model = hf.WhisperForConditionalGeneration(hf.AutoConfig.from_pretrained(WHISPER, d_model=8, **sizes))
    model.generation_config = hf.GenerationConfig.from_pretrained(WHISPER)
    processor = hf.AutoProcessor.from_pretrained(WHISPER, language="en", task="transcribe")
    for each in (model, processor):
        each.save_pretrained(folder)
    text = processor.tokenizer(TEXTS, padding=True, return_tensors="pt")
    features = processor(SOUNDS, sampling_rate=16000, return_tensors="pt")["input_features"]
    return (
        folder,
        model,
        processor,
        features,
        text.input_ids,
        text.input_ids.masked_fill(text.attention_mask == 0, -100),
    )


WHISPER_FAULTS = {
    "double-bos": lambda ids, labels: {"labels": labels},
    "eos-not-trained": lambda ids, labels: {"labels": ids.masked_fill(ids == ids[0, -1], -100)[:, 1:]},
    "pad-trained": lambda ids, labels: {"labels": ids[:, 1:]},
    "special-tokens-differ": lambda ids, labels: {"labels": labels[:, 4:]},
    "labels-misaligned": lambda ids, labels: {"labels": labels, "decoder_input_ids": ids},
}


@pytest.mark.thorough
def test_whispers_labels_are_held_against_its_frame(whisper):
    _, model, processor, features, ids, labels = whisper

    def rules(tokenizer=processor, features=features, **batch):
        return found({"input_features": features, **batch}, model, tokenizer=tokenizer)

    assert rules(labels=labels[:, 1:]) == rules(labels=labels[:, 1:], decoder_input_ids=ids[:, :-1]) == []
    for rule, make in WHISPER_FAULTS.items():
        assert rules(**make(ids, labels)) == [(rule, "error")]
    twice = torch.cat([ids[:, :1], ids[:, :-1]], 1)
    assert rules(labels=labels, decoder_input_ids=twice) == [("double-bos", "error")]
    assert rules(labels=torch.cat([labels[:, 1:4].flip(1), labels[:, 4:]], 1)) == [("special-tokens-differ", "error")]
    assert rules(labels=torch.cat([labels[:, 1:4], labels[:, 4:5].repeat(1, 450), labels[:, 4:]], 1)) == [
        ("over-length", "error")
    ]
    timed = labels[:, 1:].clone()
    timed[:, 2] += 1  # from <|notimestamps|> to <|0.00|>
    assert rules(labels=timed) == []
    assert rules(WHISPER, labels=labels[:, 3:]) == [("special-tokens-differ", "warning")]  # with no language
    assert rules(labels=torch.cat([labels[:, 1:4], timed[:, 2:]], 1)) == [("special-tokens-differ", "error")]
    for language, expected in (("french", [("special-tokens-differ", "warning")]), ("English", []), (None, [])):
        model.generation_config.language = language
        assert rules(labels=labels[:, 1:]) == expected
    zeros = torch.nn.functional.pad(features[..., :100], (0, 2900))
    assert rules(features=zeros, labels=labels[:, 1:]) == [("padding-changes-output", "warning")]


def ctc_model(norm):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    sizes |= {"conv_dim": [8] * 7, "feat_extract_norm": norm, "do_stable_layer_norm": norm == "layer"}
    return hf.Wav2Vec2ForCTC(hf.AutoConfig.from_pretrained(WAV2VEC, **sizes))


def ctc_batch(texts=TEXTS):
    processor = hf.AutoProcessor.from_pretrained(WAV2VEC)
    batch = processor(SOUNDS, sampling_rate=16000, padding=True, return_attention_mask=True, return_tensors="pt")
    text = processor.tokenizer(texts, padding=True, return_tensors="pt")
    return processor, {**batch, "labels": text.input_ids.masked_fill(text.attention_mask == 0, -100)}


def test_ctc_labels_are_held_against_the_blank_and_the_vocabulary(tmp_path):
    model, (processor, batch) = ctc_model("layer"), ctc_batch()
    labels = batch["labels"]
    assert found(batch, model, tokenizer=processor) == []
    faults = {
        "pad-trained": labels.clamp(min=0),
        "id-out-of-range": labels.masked_fill(labels == labels[0, 0], 32),
        "no-supervised-tokens": torch.full_like(labels, -100),
        "unk-in-data": ctc_batch([each.lower() for each in TEXTS])[1]["labels"],
        "over-length": ctc_batch([each * 3 for each in TEXTS])[1]["labels"],
    }
    for rule, wrong in faults.items():
        assert found(batch | {"labels": wrong}, model, tokenizer=processor) == [(rule, "error")]
    model.config.architectures = ["Wav2Vec2ForPreTraining"]  # as a model is published before it is fine-tuned
    for each in (model.config, processor):
        each.save_pretrained(tmp_path)
    assert found(batch | {"labels": faults["pad-trained"]}, tmp_path) == [("pad-trained", "error")]
    model.config.pad_token_id = 1
    assert found(batch, model, tokenizer=processor) == [("ids-disagree", "error")]
    others = {"ids-disagree", "padding-changes-output", "unchecked-labels"}
    assert {*faults, *WHISPER_FAULTS, *others} == {rule.name for rule in RULES if rule.stage is Stage.SPEECH}


@pytest.mark.thorough
def test_padded_sound_is_run_against_itself_alone():
    processor, batch = ctc_batch()
    unmasked, model = batch | {"attention_mask": None}, ctc_model("layer")
    assert found(batch, model, tokenizer=processor, run=True) == []
    for run in (True, False):
        assert found(unmasked, model, tokenizer=processor, run=run) == [("padding-changes-output", "error")]
    assert found(batch, ctc_model("group"), tokenizer=processor, run=True) == [("padding-changes-output", "warning")]


@pytest.mark.thorough
def test_a_trainer_of_speech_is_checked_and_stopped(whisper, tmp_path):
    _, model, processor, features, _, labels = whisper
    rows = [{"input_features": one, "labels": other} for one, other in zip(features, labels, strict=True)]
    arguments = training_arguments(hf.Seq2SeqTrainingArguments, tmp_path, max_steps=1)
    trainer = hf.Seq2SeqTrainer(model, arguments, hf.default_data_collator, rows, processing_class=processor)
    assert [each.rule for each in check_trainer(trainer).findings if each.severity != "note"] == ["double-bos"]
    trainer.add_callback(CheckCallback())
    with pytest.raises(BatchError, match="double-bos"):
        trainer.train()


SCRIPT = """
import sys, numpy, torch, transformers as hf
processor, model = hf.AutoProcessor.from_pretrained(sys.argv[1]), hf.{}.from_pretrained(sys.argv[1])
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in range(3):
    sounds = [numpy.random.randn(length) for length in (9000, 16000)]
    text = processor.tokenizer(["HELLO THERE", "THE RAIN FELL"], padding=True, return_tensors="pt")
    ids, labels = text.input_ids, text.input_ids.masked_fill(text.attention_mask == 0, -100)
    sound = processor(sounds, sampling_rate=16000, return_tensors="pt", {})
    ({}).backward()
    optimizer.step()
"""
OWN_LOSS = "torch.nn.functional.cross_entropy(model(**sound, decoder_input_ids=ids[:, :-1]).logits.mT, {}[:, 1:])"
OWN_CTC = "model(**sound).logits.log_softmax(-1).gather(2, ids[..., None]).sum()"


@needs_linux
@pytest.mark.slow
@pytest.mark.parametrize(
    ("is_ctc", "loss", "expected"),
    [
        (False, OWN_LOSS.format("labels"), []),
        (False, "model(**sound, labels=labels).loss", ["double-bos"]),
        (True, OWN_CTC, ["unchecked-labels", "padding-changes-output"]),
    ],
)
def test_a_dry_run_of_speech(whisper, padwise, tmp_path, is_ctc, loss, expected):
    folder = whisper[0]
    if is_ctc:
        for each in (ctc_model("group"), ctc_batch()[0]):
            each.save_pretrained(folder := tmp_path / "model")
    parts = ("AutoModelForCTC", "padding=True") if is_ctc else ("AutoModelForSpeechSeq2Seq", "")
    (tmp_path / "train.py").write_text(SCRIPT.format(*parts, loss))
    _, out, _ = padwise("dry-run", "--format", "json", "--", sys.executable, "train.py", folder)
    assert serious(json.loads(out)) == expected
