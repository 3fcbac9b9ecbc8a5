"""Each rule on a batch, with planted faults that raise it alone, and near misses that raise nothing."""

from functools import cache

import pytest
import torch
import transformers
from batch_faults import FAULTS
from hub_models import BERT, CHAT_MODELS, GPT2, MODERNBERT, ROBERTA, SMOL, T5, reference, safe
from tiny import chat, edit, random_model
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling as TrlCollator

from padwise import Collator, PadwiseError, check_batch, unpad
from padwise.audit.rules.registry import RULES
from padwise.audit.rules.rule import Stage
from padwise.checkpoint.reading import read_checkpoint

X, E = -100, 50256  # GPT-2's one special token; SmolLM2's BOS is 1, and its EOS and pad are 2
checkpoint = cache(read_checkpoint)


def row(ids, mask=None, labels=None, positions=None, **more):
    given = {"input_ids": ids, "attention_mask": mask, "labels": labels, "position_ids": positions}
    return {key: [values] for key, values in given.items() if values is not None} | more


PACKED = row([7, 8, 2, 9, 2], None, [X, 8, 2, X, 2], [0, 1, 2, 0, 1])


# For each rule: whether it is raised, the model, the task and the batch.
def roberta_leaks():
    """Later versions of transformers keep its packed sequences apart by their positions."""
    model = random_model("roberta", transformers.AutoModel)
    packed = model(torch.tensor([[7, 8, 9]]), position_ids=torch.tensor([[2, 3, 2]]))[0]
    return not torch.allclose(packed[:, :2], model(torch.tensor([[7, 8]]))[0], atol=1e-4)


CASES = {
    "eos-not-trained": [
        (True, GPT2, None, row([7, 8, E, E], [1, 1, 1, 0], [7, 8, X, X])),
        (True, GPT2, None, row([7, 8, E, E, E], None, [7, 8, X, X, X])),
        (False, GPT2, None, row([7, 8, E, E], [1, 1, 0, 0], [7, 8, X, X])),  # cut, so it has none
        (True, T5, None, {"input_ids": [[7, 1], [7, 1]], "labels": [[8, 9, X], [8, X, X]]}),
        (False, GPT2, None, row([7, 8, E, E], None, [7, 8, E, X])),
        (False, GPT2, None, row([7, E, 8, E], [1] * 4, [X, X, 8, E])),  # the user's turn end
    ],
    "pad-trained": [
        (True, GPT2, None, row([7, E, E], [1, 1, 0], [7, E, E])),
        (True, BERT, None, row([101, 103, 102, 0], [1, 1, 1, 0], [X, 7, X, 0])),
        (True, T5, None, row([7, 1], [1, 1], [8, 1, 0])),
        (False, T5, None, row([7, 1], [1, 1], [8, 1, X])),
        (False, BERT, "classify", row([101, 7, 102, 0], [1, 1, 1, 0]) | {"labels": [0]}),
    ],
    "pad-attended": [
        (True, BERT, None, row([101, 7, 102, 0, 0])),
        (True, BERT, None, row([101, 7, 102, 0], [1] * 4)),
        (True, SMOL, None, row([7, 2, 2, 2], [1] * 4, [7, 2, X, X])),
        (True, SMOL, "generate", row([2, 1, 7])),
        (False, SMOL, None, row([7, 2, 2, 2], None, [7, 2, X, X])),
        (False, SMOL, None, row([70, 80, 2], [1] * 3)),
    ],
    "real-token-masked": [
        (True, SMOL, None, row([1, 7, 2, 1, 8], [1, 1, 0, 1, 1])),
        (True, ROBERTA, None, row([0, 7, 2], [0, 1, 1])),
        (True, GPT2, None, row([7, 0, E, E], [1, 0, 0, 0])),
        (True, BERT, None, row([101, 7, 102, 0], [1, 1, 0, 0])),
        (False, GPT2, None, {"input_ids": [[7, 8, E], [7, E, E]], "attention_mask": [[1, 1, 0], [1, 0, 0]]}),
        (False, GPT2, None, {"input_ids": [[7, 8, 9], [7, E, E]], "attention_mask": [[1, 1, 1], [1, 0, 0]]}),
        (False, GPT2, None, row([7, E, 0, 0], [1, 1, 0, 0])),  # any filler will do under a mask
    ],
    "first-label-trained": [
        (True, SMOL, None, row([2, 7, 8], [0, 1, 1], [X, 7, 8])),
        (True, SMOL, None, PACKED | {"labels": PACKED["input_ids"], "use_cache": False}),
        (False, SMOL, None, row([7, 8], [1, 1], [7, 8])),
    ],
    "right-pad-generation": [
        (True, SMOL, "generate", row([70, 80, 2], [1, 1, 0])),
        (False, SMOL, None, row([7, 8, 2], [1, 1, 0])),
        (False, T5, "generate", row([7, 1, 0], [1, 1, 0])),
    ],
    "left-pad-needs-positions": [
        (True, GPT2, None, row([E, 7, 8], [0, 1, 1], [X, X, 8])),
        (True, GPT2, "generate", row([E, 7, 8], [0, 1, 1], None, [0, 1, 2])),
        (True, ROBERTA, "mlm", row([1, 0, 7, 2], [0, 1, 1, 1], None, [0, 0, 1, 2])),
        (False, ROBERTA, "mlm", row([1, 0, 7, 2], [0, 1, 1, 1])),
        (False, GPT2, "generate", row([E, 7, 8], [0, 1, 1])),
        (False, SMOL, None, row([2, 7, 8], [0, 1, 1], [X, X, 8])),
    ],
    "packing-leaks": [
        (True, SMOL, None, PACKED),
        (True, SMOL, None, PACKED | {"attention_mask": [[1] * 5], "use_cache": False}),
        (True, SMOL, None, row([7, 8, 9], cu_seq_lens_q=[0, 2, 3], use_cache=False)),
        (True, MODERNBERT, None, row([7, 8, 9], positions=[0, 1, 0])),
        (True, ROBERTA, None, row([7, 8, 9], positions=[0, 1, 0])),
        (True, GPT2, None, row([7, 8, 9], seq_idx=[[0, 0, 1]], use_cache=False)),
        (True, BERT, None, row([7, 8, 9], [1, 1, 2])),
        (True, BERT, "classify", row([7, 8, 9], positions=[0, 1, 0])),
        (roberta_leaks, ROBERTA, None, row([0, 7, 2, 0, 9, 2], positions=[2, 3, 4, 2, 3, 4])),
        (False, SMOL, None, PACKED | {"use_cache": False}),
    ],
    "double-bos": [
        (True, SMOL, None, row([2, 1, 1, 7], [0, 1, 1, 1])),
        (True, BERT, None, row([101, 101, 7, 102])),
        (False, GPT2, None, row([E, E, 7], [0, 1, 1])),
    ],
    "double-eos": [
        (True, SMOL, None, row([7, 2, 2, 2], [1, 1, 1, 0])),
        (True, T5, None, row([7, 1, 1, 0], [1, 1, 1, 0])),
        (True, T5, None, row([7, 1], None, [8, 1, 1])),
        (False, ROBERTA, None, row([0, 7, 2, 2, 8, 2])),
    ],
    "no-supervised-tokens": [
        (True, SMOL, None, {"input_ids": [[7, 8], [7, 8]], "labels": [[7, 8], [7, X]]}),
        (True, BERT, None, row([101, 7, 102], None, [X] * 3)),
        (False, BERT, None, {"input_ids": [[101, 103, 102], [101, 8, 102]], "labels": [[X, 8, X], [X] * 3]}),
    ],
    "id-out-of-range": [
        (True, GPT2, None, row([7, E + 1])),
        (True, GPT2, None, row([7, 8], None, [-1, 8])),
        (False, T5, None, row([32127, 1])),  # a spare row
    ],
}


@pytest.mark.parametrize(("rule", "case"), [(rule, case) for rule, cases in CASES.items() for case in cases])
def test_rule(rule, case):
    is_raised, model, task, batch = case
    is_raised = is_raised() if callable(is_raised) else is_raised
    report = check_batch(batch, checkpoint(model), task)
    assert [each.rule for each in report.findings if each.severity != "note" or each.rule == rule] == [rule] * is_raised
    assert report.ok != is_raised


def test_every_rule_has_a_fault_and_a_near_miss():
    tested_elsewhere = {rule for rule, _, _ in FAULTS.values()} | {"differs-from-alone", "unchecked-batch"}
    tested_elsewhere |= {"wrong-stop-ids", "generation-depends-on-pads", "answer-has-no-room"}  # in dry runs
    tested_elsewhere |= {"decoding-step-differs", "stale-cache"}
    tested_elsewhere |= {"sample-changed", "sample-mask-wrong", "unchecked-samples"}  # in test_rollouts.py
    tested_elsewhere |= {"wrong-token-types", "wrong-image-positions"}  # with the other tests on images
    assert {*CASES, *tested_elsewhere} == {rule.name for rule in RULES if rule.stage is Stage.BATCH}
    assert all({case[0] for case in cases} >= {True, False} for cases in CASES.values())


@pytest.mark.thorough
@pytest.mark.parametrize("name", [*CHAT_MODELS, GPT2])
def test_right_batches_raise_nothing(name, model_named):
    model, tok = checkpoint(model_named(name)), safe(model_named(name))
    rows = [{"question": "Why?", "answer": "Because."}, {"text": "A."}, {"text": "A longer text. " * 9}]
    rows += [{"messages": chat("Hi", "Hello!", "Bye", "Bye!")}] * (name != GPT2)
    examples = list(map(tok.encode_record, rows))
    ours = [Collator(model, padding_side=side, pad_to_multiple_of=8) for side in ("left", "right")]
    for collate in (*ours, TrlCollator(ours[0].pad_id)):
        assert check_batch(collate(examples), model).findings == []
    prompts = [
        tok.encode(text) if name == GPT2 else tok.encode_chat(chat(text), add_generation_prompt=True)
        for text in ("Hi", "Why is that?")
    ]
    assert check_batch(Collator(model, "generate")(prompts), model, "generate").findings == []
    flat = TrlCollator(ours[0].pad_id, padding_free=True, pad_to_multiple_of=64)(examples)
    assert check_batch(flat | {"use_cache": False}, model).findings == []


@pytest.mark.thorough
@pytest.mark.parametrize(("name", "task"), [(BERT, "mlm"), (ROBERTA, "mlm"), (T5, "seq2seq")])
def test_right_batches_of_other_tasks_raise_nothing(name, task):
    examples = [safe(name).encode_record({"question": "Why not? " * n, "answer": "So. " * (9 - n)}) for n in (1, 8)]
    torch.manual_seed(0)
    theirs = transformers.DataCollatorForSeq2Seq if name == T5 else transformers.DataCollatorForLanguageModeling
    for collate in (Collator(checkpoint(name), task), theirs(reference(name))):
        assert check_batch(collate(list(map(dict, examples))), checkpoint(name)).findings == []


@pytest.mark.thorough
@pytest.mark.parametrize(
    "model_type",
    ["gpt2", "llama", "mistral", "opt", "biogpt", "gpt_neox", "lfm2", "bert", "roberta", "distilbert", "modernbert"],
)
def test_what_is_said_of_a_model_is_what_it_does(model_type):
    model = random_model(model_type, transformers.AutoModel, num_key_value_heads=2, full_attn_idxs=[1])
    offset = 2 * (model_type == "roberta")
    alone = model(torch.tensor([[7, 8, 9]]))[0]
    layouts = {
        "left-pad-needs-positions": row([1, 1, 7, 8, 9], [0, 0, 1, 1, 1]),
        "packing-leaks": row([5, 6, 7, 8, 9], positions=[offset + n for n in (0, 1, 0, 1, 2)]),
    }
    for rule, lists in layouts.items():
        batch = {key: torch.tensor(value) for key, value in lists.items()} | {"use_cache": False}
        differs = not torch.allclose(model(**batch)[0][:, 2:], alone, atol=1e-3)
        report = check_batch(batch, model, "causal", ignore="unchecked-batch")
        assert [finding.rule for finding in report.findings] == [rule] * differs


def test_an_unpadded_model_does_not_leak():
    model, batch = random_model("modernbert", transformers.AutoModel), row([7, 8, 9], [1, 1, 1], None, [0, 1, 0])
    assert not check_batch(batch, model, ignore="unchecked-batch").ok
    assert check_batch(batch, unpad(model), ignore="unchecked-batch").ok


def test_reports_say_where_and_what_was_skipped():
    report = check_batch({"input_ids": [[101, 7, 8, 102], [101, 102, 0, 0]]}, checkpoint(BERT))
    assert report.to_dict()["findings"][0]["locations"][0]["row"] == 2
    assert "input_ids[1, 2]" in str(report)
    assert {"eos-not-trained", "right-pad-generation"} <= {skipped.rule for skipped in report.skipped}


@pytest.mark.parametrize(
    ("batch", "cause"),
    [([{"input_ids": [1]}], "a mapping"), ({"input_ids": [[1], [1, 2]]}, "one width"), (row([1, 2], [1]), "shape")],
)
def test_what_is_no_batch(batch, cause):
    with pytest.raises(PadwiseError, match=cause):
        check_batch(batch, checkpoint(GPT2))


def test_unpad_is_not_advised_for_a_model_that_it_refuses(folder):
    edit(folder / "config.json", model_type="bloom", architectures=["BloomForCausalLM"])
    (finding,) = [each for each in check_batch(PACKED, folder).findings if each.rule == "packing-leaks"]
    assert finding.remedy.startswith("Do not pack")
