"""Damage right batches at random, and count how often a finding points at the damage. Run with -s for the figures."""

import re
from collections import Counter

import pytest
import torch
import transformers
from hub_models import BERT, T5, reference, safe
from mutants import mutants, padded
from tiny import chat, random_model
from trl_templates import SYSTEM, TEMPLATES, write_llama

from padwise import Collator, SafeTokenizer, check_batch
from padwise.audit.measure.batch.examined import Execution
from padwise.audit.measure.batch.reading import read_batch
from padwise.audit.measure.reference.reference import Reference
from padwise.audit.rules.batch_runner import audit_batches
from padwise.checkpoint.reading import read_checkpoint

NEAR = 2  # columns from the damage
CHATS = [
    chat("What is the capital of Peru?", "Lima, on the coast."),
    [SYSTEM, *chat("Name a prime.", "Seven.", "And an even one?", "Only two is.")],
    chat("Hi", "Hello! How can I help?", "Count to three", "1, 2, 3"),
    chat("Write a line about rain, and keep it short.", "Rain taps the glass.\n\nThe street shines."),
]
TEXTS = [each[-2]["content"] + " " + each[-1]["content"] for each in CHATS]
FAMILIES = list({re.match(r"[a-z]+\d*(_vl|_\d)?", name)[0]: name for name in reversed(TEMPLATES)}.values())[::-1]


def findings(batch, learned):
    return audit_batches([read_batch(batch, learned, None)], learned, (), Execution()).outcome[0]


def is_at_the_damage(found, mutant):
    places = [
        (place.row - 1, int(re.search(r"(\d+)\]", place.excerpt)[1]))
        for finding in found
        if finding.severity != "note"
        for place in finding.locations
    ]
    return any(
        first - NEAR <= column <= last + NEAR for row, column in places for first, last in mutant.places.get(row, ())
    )


@torch.no_grad()
def outcomes(model, tokenizer, rows, task, rounds, name):
    """For each mutant that changes the loss: its kind, and whether it was found."""
    checkpoint, pad_id = read_checkpoint(model, tokenizer=tokenizer), tokenizer.pad_token_id
    learned = Reference(checkpoint)  # once, where check_batch would for each mutant
    used = {each for row in rows for each in row["input_ids"]} | {
        pad_id,
        tokenizer.eos_token_id,
        tokenizer.bos_token_id,
    }
    special = sorted(used & set(tokenizer.added_tokens_decoder) - {tokenizer.mask_token_id, tokenizer.unk_token_id})
    right = padded(rows, pad_id)
    assert [each for each in check_batch(right, checkpoint).findings if each.severity != "note"] == []
    right_loss = model(**right).loss
    return Counter(
        (mutant.kind, is_at_the_damage(findings(mutant.batch, learned), mutant))
        for mutant in mutants(rows, special, pad_id, task, rounds, name)
        if not torch.isclose(model(**mutant.batch).loss, right_loss, rtol=1e-6, atol=0)
    )


def of_template(name, folder, rounds):
    folder.mkdir()
    model, tokenizer = write_llama(folder, name)
    tok, rows = SafeTokenizer(folder), []
    for messages in CHATS:
        takes_system = "ystem" in tokenizer.chat_template and "not supported" not in tokenizer.chat_template
        example = tok.encode_chat(messages if takes_system else [each for each in messages if each != SYSTEM])
        rows.append({"input_ids": example.input_ids, "labels": example.labels})
    return outcomes(model, tokenizer, rows, "causal", rounds, name)


def of_bert(rounds):
    model = random_model("bert", transformers.AutoModelForMaskedLM, vocab_size=30522, pad_token_id=0)
    collate = Collator(BERT, "mlm", mlm_probability=0.3, seed=0)
    batches = [collate([safe(BERT).encode(text)]) for text in TEXTS]
    rows = [{key: batch[key][0].tolist() for key in ("input_ids", "labels")} for batch in batches]
    return outcomes(model, reference(BERT), rows, "mlm", rounds, BERT)


def of_t5(rounds):
    ids = {"pad_token_id": 0, "eos_token_id": 1, "decoder_start_token_id": 0, "bos_token_id": None}
    model = random_model("t5", transformers.AutoModelForSeq2SeqLM, vocab_size=32128, d_ff=48, d_kv=8, **ids)
    pairs = [reference(T5)(each[-2]["content"], text_target=each[-1]["content"]) for each in CHATS]
    rows = [{key: pair[key] for key in ("input_ids", "labels")} for pair in pairs]
    return outcomes(model, reference(T5), rows, "seq2seq", rounds, T5)


def share_found(counts):
    return sum(number for (_, is_found), number in counts.items() if is_found) / counts.total()


def test_a_few_mutants_are_found(tmp_path):
    assert share_found(of_template("llama3", tmp_path / "model", 1)) >= 0.95


@pytest.mark.slow
@pytest.mark.sweep
def test_mutants_are_found_at_the_right_place(tmp_path):
    assert len(FAMILIES) >= 30
    chats = sum((of_template(name, tmp_path / name, 1) for name in FAMILIES), Counter())
    groups = {f"{len(FAMILIES)} templates": chats, "BERT": of_bert(8), "T5": of_t5(8)}
    for name, counts in (groups | {"all": sum(groups.values(), Counter())}).items():
        missed = {kind: number for (kind, is_found), number in counts.items() if not is_found}
        print(f"{name}: {share_found(counts):.1%} of {counts.total()}. Missed: {missed}")
    assert share_found(sum(groups.values(), Counter())) >= 0.95
