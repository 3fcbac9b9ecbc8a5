import pickle

import numpy as np
import pytest
import torch
import transformers
from hub_models import BERT, GPT2, MODERNBERT, ROBERTA, SMOL, SST2, T5, safe
from hypothesis import given
from hypothesis import strategies as st
from tiny import PAD, chat, random_model, slow
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForMaskedLM, AutoModelForSequenceClassification
from zoo import tiny_model

from padwise import Collator, PadwiseError

TEXTS = ["The harbour was quiet, and the boats lay still under the fog.", "Yes!", "Where is the station, please?"]
IDS = [list(range(5, 25)), [30, 31, 32], list(range(40, 51))]
GROUPED = {"num_key_value_heads": 2, "head_dim": 8}
WINDOWED = GROUPED | {"sliding_window": 4}
BART = {"decoder_layers": 1, "decoder_attention_heads": 4, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32}


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def alone(model, example, **more):
    return model(**{key: torch.tensor([value]) for key, value in example.items()}, **more)


def largest_difference(model, collate, examples):
    """Between each example's outputs in the batch and alone, in transformers' plainest call."""
    batch = collate(examples)
    outputs = model(**{key: value for key, value in batch.items() if key != "labels"})[0]
    singles = [alone(model, {k: v for k, v in example.items() if k != "labels"})[0][0] for example in examples]
    return (outputs[batch["attention_mask"] == 1] - torch.cat(singles)).abs().max().item()


@pytest.mark.slow
@pytest.mark.parametrize("name", [GPT2, SMOL, BERT, ROBERTA, MODERNBERT])
def test_real_models_give_the_results_and_the_loss_of_running_alone(name):
    is_decoder = name in (GPT2, SMOL)
    model = (AutoModelForCausalLM if is_decoder else AutoModelForMaskedLM).from_pretrained(name, dtype=torch.float32)
    if is_decoder:
        rows = [{"text": text} for text in TEXTS] + [{"prompt": TEXTS[2], "completion": " Left."}]
        examples = list(map(safe(name).encode_record, rows))
    else:
        examples = [
            dict(safe(name).encode(text, pair)) for text, pair in zip(TEXTS, ("Is it?", None, None), strict=True)
        ]
        examples = [{**example, "labels": example["input_ids"]} for example in examples]
    weights = [sum(label != -100 for label in example["labels"][is_decoder:]) for example in examples]
    expected = np.average([alone(model, example).loss.item() for example in examples], weights=weights)

    for side in ("left", "right"):
        for options in ({}, {"pad_to": 64}):
            collate = Collator(name, padding_side=side, **options)
            assert largest_difference(model, collate, examples) < 1e-3
            assert model(**collate(examples)).loss.item() == pytest.approx(expected, abs=1e-4)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        *((name, GROUPED) for name in ("llama", "qwen2", "qwen3", "phi3", "olmo2")),
        *((name, WINDOWED) for name in ("mistral", "gemma2", "gemma3_text")),
        *((name, {}) for name in ("gpt_neox", "gpt_bigcode", "bloom", "falcon", "biogpt", "xglm", "mpt")),
        ("opt", {"ffn_dim": 32, "word_embed_proj_dim": 32}),
        *(
            (name, {})
            for name in ("distilbert", "albert", "electra", "xlm-roberta", "camembert", "mpnet", "deberta-v2")
        ),
        ("roberta", {"pad_token_id": 3}),
    ],
)
@pytest.mark.parametrize("side", ["left", "right"])
def test_other_architectures(model_type, settings, side):
    model = random_model(model_type, AutoModel, **settings)
    collate = Collator(model, padding_side=side, pad_to_multiple_of=8)
    assert largest_difference(model, collate, [{"input_ids": ids} for ids in IDS]) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("name", [GPT2, SMOL, T5])
def test_generate_continues_each_prompt_as_it_does_alone(name):
    auto = transformers.AutoModelForSeq2SeqLM if name == T5 else AutoModelForCausalLM
    model, tok = auto.from_pretrained(name, dtype=torch.float32), safe(name)
    examples = [
        tok.encode_chat(chat(text), add_generation_prompt=True) if name == SMOL else tok.encode(text) for text in TEXTS
    ]
    options = {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False}
    together = model.generate(**Collator(model, task="generate")(examples), **options)
    for example, row in zip(examples, together, strict=True):
        assert row[-6:].tolist() == model.generate(torch.tensor([example.input_ids]), **options)[0, -6:].tolist()


@pytest.mark.parametrize("weights", ["random", slow("real")])
def test_classify(weights):
    if weights == "real":
        model = AutoModelForSequenceClassification.from_pretrained(SST2)
    else:
        model = random_model("distilbert", AutoModelForSequenceClassification, vocab_size=30522, hidden_dim=48)
    examples = [safe(SST2).encode_record({"text": text, "label": n % 2}) for n, text in enumerate(TEXTS)]
    singles = [alone(model, {"input_ids": each.input_ids, "labels": each.label}) for each in examples]
    output = model(**Collator(SST2, task="classify")(examples))
    assert torch.allclose(output.logits, torch.cat([each.logits for each in singles]), atol=1e-4)
    assert output.loss.item() == pytest.approx(np.mean([each.loss.item() for each in singles]), abs=1e-4)
    with pytest.raises(PadwiseError, match="first token"):
        Collator(model, task="classify", padding_side="left")


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_decoder_classifier_is_padded_with_the_id_that_it_pools_by(side, folder):
    model = random_model("gpt2", AutoModelForSequenceClassification, pad_token_id=None, num_labels=1)
    with pytest.raises(PadwiseError, match=r"config\.pad_token_id"):
        Collator(model, task="classify")
    model.config.pad_token_id = 2  # and the tokenizer's is another
    batch = Collator(model, "classify", side, tokenizer=folder)([{"input_ids": ids, "label": 0.5} for ids in IDS])
    assert batch["labels"].dtype == torch.float32
    assert torch.allclose(
        model(**batch).logits, torch.cat([alone(model, {"input_ids": i}).logits for i in IDS]), atol=1e-4
    )


@pytest.mark.thorough
def test_eos_is_trained_when_it_is_also_the_pad():
    batch = Collator(GPT2)([safe(GPT2).encode_record({"text": text}) for text in TEXTS])
    assert (batch["labels"] == 50256).sum(1).tolist() == [1, 1, 1]
    assert (batch["input_ids"] == 50256).sum() > 3


@given(
    rows=st.lists(st.lists(st.sampled_from([0, 7, PAD]), min_size=1, max_size=9), min_size=1, max_size=5),
    side=st.sampled_from(["left", "right"]),
    multiple=st.integers(1, 8),
)
def test_masks_come_from_lengths(folder, rows, side, multiple):
    collate = Collator(folder, padding_side=side, pad_to_multiple_of=multiple, return_tensors="np")
    batch = collate([{"input_ids": ids} for ids in rows])
    assert batch["input_ids"].shape[1] == -(-max(map(len, rows)) // multiple) * multiple
    for index, ids in enumerate(rows):
        real = batch["attention_mask"][index] == 1
        assert real[-1 if side == "left" else 0]
        assert batch["input_ids"][index][real].tolist() == ids
        assert batch["position_ids"][index][real].tolist() == list(range(len(ids)))
        assert batch["labels"][index][real].tolist() == [-100 if side == "left" else ids[0], *ids[1:]]
        assert set(batch["labels"][index][~real]) <= {-100}


def test_pads_that_an_example_brings_are_taken_off(folder):
    batch = Collator(folder)([{"input_ids": [PAD, 5, 6], "attention_mask": [0, 1, 1]}])
    assert batch["input_ids"].tolist() == [[5, 6]]


def test_works_in_trainer_and_pickles_without_the_model(folder, tmp_path):
    model = random_model("llama", AutoModelForCausalLM)
    collate = pickle.loads(pickled := pickle.dumps(Collator(model, tokenizer=folder)))
    assert len(pickled) < 5000
    examples = [{"input_ids": ids} for ids in IDS]
    expected = np.average([alone(model, {"input_ids": i, "labels": i}).loss.item() for i in IDS], weights=[19, 2, 10])
    arguments = transformers.TrainingArguments(tmp_path, max_steps=1, report_to=[], use_cpu=True, save_strategy="no")
    with torch.enable_grad():
        trainer = transformers.Trainer(model, arguments, collate, train_dataset=examples)
        result = trainer.train()
    # Early versions of Trainer divide by a count that includes each row's first label, whoever made the batch.
    count = trainer.get_batch_samples(iter([{"labels": torch.tensor([ids])} for ids in IDS]), 3, "cpu")[1].item()
    assert count in (31, 31 + len(IDS))
    assert result.training_loss == pytest.approx(expected * 31 / count, abs=1e-4)


def test_refuses_what_it_cannot_make_right(folder):
    refusals = {
        "padwise.unpad": lambda: Collator(folder, flat=True),
        "packed sequences": lambda: Collator(folder)([{"input_ids": [5, 6, 7], "position_ids": [0, 1, 0]}]),
        "more than pad_to=2": lambda: Collator(folder, pad_to=2)([{"input_ids": [5, 6, 7]}]),
        "Example 1 has no tokens": lambda: Collator(folder)([{"input_ids": [5]}, {"input_ids": []}]),
        "no 'input_ids'": lambda: Collator(folder)([{"text": "a"}]),
        "'labels' should be": lambda: Collator(folder)([{"input_ids": [5, 6], "labels": [5]}]),
        "class index": lambda: Collator(folder, "classify")([{"input_ids": [5], "label": "good"}]),
        "encoder-decoder": lambda: Collator(T5),
        "takes no position_ids": lambda: Collator(random_model("bart", AutoModel, **BART), "generate", "left"),
        "from a pad. Pad on the left": lambda: Collator(folder, "generate", "right"),
        "task is": lambda: Collator(folder, task="casual"),
    }
    for message, attempt in refusals.items():
        with pytest.raises(PadwiseError, match=message):
            attempt()


def test_labels_for_each_token_are_kept(folder):
    examples = [{"input_ids": [5, 6, 7], "labels": [-100, 1, 0]}, {"input_ids": [5], "labels": [2]}]
    assert Collator(folder, "classify")(examples)["labels"].tolist() == [[-100, 1, 0], [2, -100, -100]]
    assert Collator(folder, "classify")([{"input_ids": [5, 6], "labels": [0.0, 1.0]}])["labels"].dtype == torch.float32
    assert Collator(folder)([{"input_ids": [5, 6, 7], "completion_mask": [0, 0, 1]}])["labels"].tolist() == [
        [-100, -100, 7]
    ]
    with pytest.raises(PadwiseError, match="task='classify'"):
        Collator(BERT)([{"input_ids": [5], "label": 1}])


@pytest.mark.parametrize(
    ("config", "unsafe"),
    [
        (transformers.XLNetConfig(vocab_size=99, d_model=16, n_layer=1, n_head=2, d_inner=16), "right"),
        (transformers.XLMConfig(vocab_size=99, emb_dim=16, n_layers=1, n_heads=2), "left"),
        (transformers.T5Config(vocab_size=99, d_model=16, d_ff=16, num_layers=1, decoder_start_token_id=0), "left"),
    ],
    ids=["xlnet", "xlm", "t5"],
)
def test_a_classifier_is_padded_on_the_side_that_its_head_does_not_read(config, unsafe):
    model = AutoModelForSequenceClassification.from_config(config).eval()
    examples = [{"input_ids": [*ids, 1]} for ids in IDS]
    singles = torch.cat([alone(model, example).logits for example in examples])
    assert torch.allclose(model(**Collator(model, "classify")(examples)).logits, singles, atol=1e-5)
    with pytest.raises(PadwiseError, match="Pad on the"):
        Collator(model, "classify", unsafe)


@pytest.mark.thorough
@pytest.mark.parametrize("weights", ["random", slow("real")])
def test_seq2seq_gives_the_loss_of_running_alone(weights):
    if weights == "real":
        model = transformers.AutoModelForSeq2SeqLM.from_pretrained(T5)
    else:
        ids = {"vocab_size": 32128, "pad_token_id": 0, "decoder_start_token_id": 0}
        model = random_model("t5", transformers.AutoModelForSeq2SeqLM, d_ff=48, **ids)
    examples = [safe(T5).encode_record({"prompt": a, "completion": b}) for a, b in zip(TEXTS, TEXTS[::-1], strict=True)]
    losses = [alone(model, example).loss.item() for example in examples]
    expected = np.average(losses, weights=[len(example.labels) for example in examples])
    for options in ({}, {"padding_side": "left", "pad_to_multiple_of": 8}):
        assert model(**Collator(T5, "seq2seq", **options)(examples)).loss.item() == pytest.approx(expected, abs=1e-4)
    assert Collator(T5, "seq2seq")([{"input_ids": [5, 1], "labels": [7, 1, 0]}])["labels"].tolist() == [[7, 1, -100]]
    with pytest.raises(PadwiseError, match="Example 1 has no 'labels'"):
        Collator(T5, "seq2seq")([examples[0], {"input_ids": [5]}])
    with pytest.raises(PadwiseError, match="does not fit"):
        Collator(GPT2, "seq2seq")


@pytest.mark.parametrize(
    ("model_type", "auto_class", "side", "cause"),
    [
        ("convbert", AutoModelForMaskedLM, "right", "pads on the right changed"),
        ("llama4_text", AutoModelForCausalLM, "left", "in rows of over 40 tokens"),
    ],
)
def test_raises_where_a_masked_pad_changes_the_results(model_type, auto_class, side, cause):
    collate = Collator(tiny_model(model_type, auto_class, floor_scale=40, attention_chunk_size=40), padding_side=side)
    long, short = ({"input_ids": ids, "labels": ids} for ids in (list(range(10, 60)), [10, 11]))
    collate([long, long])
    with pytest.raises(PadwiseError, match=cause):
        collate([long, short])


def test_measuring_leaves_the_model_as_it_was():
    model = random_model("big_bird", AutoModelForMaskedLM).train()  # which gives up sparse attention on a short input
    Collator(model)
    assert (model.bert.attention_type, model.training) == ("block_sparse", True)
