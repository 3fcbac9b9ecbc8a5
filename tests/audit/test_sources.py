"""A run's ids, held against its data set's rows, and its model's results against what they may depend on."""

import copy
import json
import random

import numpy as np
import pytest
import torch
import transformers as hf
from tiny import CHATML, EOS, PAD, chat, edit, random_model, save_weights
from tokenizers import Tokenizer
from trainers import CHATS, make_trainer

from padwise import BatchError, CheckCallback, SafeTokenizer, check_batch, check_trainer

pytestmark = pytest.mark.thorough


@pytest.fixture
def trainer_of(folder, tmp_path):
    save_weights(folder)

    def make(kind, data, given=None, **settings):
        model, tokenizer = hf.AutoModelForCausalLM.from_pretrained(folder), hf.AutoTokenizer.from_pretrained(folder)
        return make_trainer(kind, model, tokenizer, tmp_path / "out", data, given, **settings)

    return make


@pytest.fixture
def ids_of(folder):
    tokenizer = hf.AutoTokenizer.from_pretrained(folder)
    return lambda messages: tokenizer.apply_chat_template(messages)["input_ids"]


def serious(report):
    return {finding.rule: finding for finding in report.findings if finding.severity != "note"}


def test_a_few_faulty_rows_are_found_beyond_the_first_batches(trainer_of, ids_of):
    ids = [ids_of(chat(f"Count to {n}.", "No." * (1 + n % 5))) for n in range(300)]
    faulty = range(31, 300, 30)
    labels = [[*row[:-2], -100, -100] if n in faulty else row for n, row in enumerate(ids)]
    report = check_trainer(trainer_of("Trainer", {"input_ids": ids, "labels": labels}), batches=1)
    assert list(serious(report)) == ["eos-not-trained"]
    assert [place.row - 1 for place in serious(report)["eos-not-trained"].locations] == list(faulty)
    assert (report.compared.data_set_rows, report.compared.data_set_size) == (300, 300)


@pytest.mark.parametrize("is_dropped", [False, True])
def test_ids_must_hold_what_their_row_holds(trainer_of, ids_of, is_dropped):
    chats = [[{"role": "system", "content": "Be brief."}, *each] for each in CHATS]
    ids = [ids_of(each[is_dropped:]) for each in chats]
    found = serious(check_trainer(trainer_of("Trainer", {"messages": chats, "input_ids": ids, "labels": ids})))
    assert list(found) == ["differs-from-row"] * is_dropped
    assert not is_dropped or "system Be brief." in found["differs-from-row"].drawing[0]


@pytest.mark.parametrize("is_safe", [True, False])
def test_a_control_token_in_a_message_counts_only_if_the_run_forged_it(trainer_of, folder, ids_of, is_safe):
    chats = [chat("What does <|im_start|> do?", "It opens a turn."), *CHATS]
    ids = [SafeTokenizer(folder).encode_chat(each).input_ids if is_safe else ids_of(each) for each in chats]
    report = check_trainer(trainer_of("Trainer", {"messages": chats, "input_ids": ids, "labels": ids}))
    assert ("control-text-in-data" in serious(report)) != is_safe


CALL = "{{ m.tool_calls[0].function.name }}({{ m.tool_calls[0].function.arguments | tojson }})"


def write_calls(folder, calls):
    template = CHATML.replace("{{ m.content }}", "{{ m.content }}{% if m.tool_calls %}" + calls + "{% endif %}")
    edit(folder / "tokenizer_config.json", chat_template=template)


def with_call(arguments):
    call = {"type": "function", "function": {"name": "weather", "arguments": arguments}}
    return [
        {"role": "user", "content": "Is it wet in Oslo?"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
    ]


@pytest.mark.parametrize(
    ("calls", "arguments", "found"),
    [
        (
            CALL,
            {"city": "Oslo"},
            [],
        ),
        (
            CALL,
            json.dumps({"city": "Oslo"}),
            ["tool-call-garbled"],
        ),
        ("", {"city": "Oslo"}, ["text-dropped"]),
    ],
    ids=["right", "encoded-twice", "dropped"],
)
def test_the_rules_on_data_apply_to_a_trainers_rows(trainer_of, folder, calls, arguments, found):
    write_calls(folder, calls)
    report = check_trainer(trainer_of("SFT", {"messages": [with_call(arguments)] * 4}))
    assert [finding.rule for finding in report.findings if finding.severity == "error"] == found


@pytest.mark.parametrize(
    ("prompt", "completion", "found"),
    [("Who asks? Then ", "the user.", ["prompt-merges-with-answer"]), ("Who asks? Then", " the user.", [])],
)
def test_a_prompts_last_space_must_not_merge_with_its_answer(trainer_of, prompt, completion, found):
    data = {"prompt": [prompt] * 4, "completion": [completion] * 4}
    assert [rule for rule in serious(check_trainer(trainer_of("SFT", data))) if rule != "wrong-format"] == found


def test_a_run_that_trains_no_token_is_no_pass(trainer_of, ids_of):
    ids = [ids_of(each) for each in CHATS]
    report = check_trainer(trainer_of("Trainer", {"input_ids": ids, "labels": [[-100] * len(row) for row in ids]}))
    assert not report.ok


def sees_ahead(model):
    """Let each token's attention output take in the next token's, as a faulty patch of the attention might."""
    attention = model.model.layers[0].self_attn
    attention.o_proj.register_forward_hook(lambda _, __, output: output + output.roll(-1, 1))
    return model


def test_each_check_finds_a_model_that_sees_ahead(trainer_of):
    trainer = trainer_of("Trainer", None, {"callbacks": [CheckCallback()]})
    batch = {"input_ids": torch.tensor([[7, 8, 9, 10, 11, 12, EOS], [7, 8, 9, EOS, PAD, PAD, PAD]])}
    batch |= {
        "attention_mask": batch["input_ids"] != PAD,
        "labels": batch["input_ids"].where(batch["input_ids"] != PAD, -100),
    }
    assert "target-visible" not in serious(check_batch(batch, trainer.model, run=True))
    assert "target-visible" in serious(check_batch(batch, sees_ahead(trainer.model), run=True))
    assert list(serious(check_trainer(trainer))) == ["target-visible"]
    with pytest.raises(BatchError, match="target-visible"):
        trainer.train()


def test_a_collator_that_changes_its_rows_or_counts_its_calls_is_not_disturbed(trainer_of):
    rows, calls = [{"input_ids": [7, 8, 9]} for _ in range(8)], []

    class Appends:
        def __call__(self, features):
            for each in features:
                each["input_ids"].append(EOS)
            return dict.fromkeys(("input_ids", "labels"), torch.tensor([each["input_ids"] for each in features]))

    def counts(features):
        calls.append(len(features))
        return Appends()(features)

    assert not serious(check_trainer(trainer_of("Trainer", rows, {"data_collator": Appends()})))
    assert rows == [{"input_ids": [7, 8, 9]}] * 8
    for collator in (Appends(), counts):
        given = {"data_collator": collator, "callbacks": [CheckCallback()]}
        trainer_of("Trainer", own := copy.deepcopy(rows), given, max_steps=4).train()
        assert own == [{"input_ids": [7, 8, 9, EOS]}] * 8
    assert calls == [2] * 4


def test_a_buffer_that_the_model_replaces_is_put_back(trainer_of):
    trainer = trainer_of("Trainer", None, {"callbacks": [CheckCallback()]})
    (layer := trainer.model.model.layers[0]).register_buffer("calls", torch.zeros(()))
    layer.register_forward_pre_hook(lambda *_: setattr(layer, "calls", layer.calls + layer.training))
    trainer.train()
    assert layer.calls == trainer.state.global_step == 2


def test_the_callback_stops_a_run_whose_calls_are_all_garbled(trainer_of, folder):
    write_calls(folder, CALL)
    data = {"messages": [with_call(json.dumps({"city": "Oslo"}))] * 4}
    with pytest.raises(BatchError, match="tool-call-garbled"):
        trainer_of("SFT", data, {"callbacks": [CheckCallback()]}).train()


def test_a_model_that_is_built_from_a_config_may_have_any_tokenizer(trainer_of, folder):
    trainer, other = trainer_of("Trainer", None), Tokenizer.from_file(str(folder / "tokenizer.json"))
    document = json.loads(other.to_str())
    document["model"]["vocab"] = {token: PAD - 1 - at for token, at in document["model"]["vocab"].items()}
    renumbered = hf.PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(json.dumps(document)))
    assert serious(check_trainer(trainer, tokenizer=renumbered))["wrong-tokenizer"].severity == "error"
    torch.manual_seed(1)
    trainer.model = hf.AutoModelForCausalLM.from_config(trainer.model.config)
    assert "wrong-tokenizer" not in serious(check_trainer(trainer, tokenizer=renumbered))


def test_rows_with_several_choices_are_read(folder, tmp_path):
    model = random_model("bert", hf.AutoModelForMultipleChoice)
    rows = [{"input_ids": [[7, 8, 9], [7, 8, 10]], "labels": n % 2} for n in range(4)]
    given, tokenizer = {"data_collator": hf.default_data_collator}, hf.AutoTokenizer.from_pretrained(folder)
    assert check_trainer(make_trainer("Trainer", model, tokenizer, tmp_path, rows, given)).compared.sequences == 8


@pytest.mark.parametrize("make", [random.Random, np.random.default_rng])
def test_a_data_sets_own_generator_is_left_as_it_was(trainer_of, make):
    generator = make(0)

    class Augmented(torch.utils.data.Dataset):
        def __len__(self):
            return 4

        def __getitem__(self, _):
            return {"input_ids": (ids := [7 + int(9 * generator.random()), EOS]), "labels": ids}

    check_trainer(trainer_of("Trainer", Augmented()))
    assert generator.random() == make(0).random()
