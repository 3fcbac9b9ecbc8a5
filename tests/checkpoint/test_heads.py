"""Every part of padwise agrees on what head a model has."""

import peft
import pytest
import torch
import transformers
from tiny import EOS, edit, random_model, save_weights, write_rows

from padwise import Classifier, Generator, ModelError, TokenSpec, check, check_batch
from padwise.checkpoint.heads import Head


def described(model):
    architecture = TokenSpec.load(model).architecture
    return architecture.head, architecture.generates, architecture.pools_by_pad


def save_adapter(folder, auto_class, task):
    save_weights(folder)
    model = peft.get_peft_model(auto_class.from_pretrained(folder), peft.LoraConfig(task_type=task))
    model.save_pretrained(folder.parent / "adapter")
    return model, folder.parent / "adapter"


@pytest.mark.parametrize(
    ("name", "head", "generates"),
    [
        ("LlamaForCausalLM", Head.LANGUAGE_MODEL, True),
        ("LlamaForCausalLMWithValueHead", Head.LANGUAGE_MODEL, True),
        ("LlamaModel", Head.UNSTATED, True),
        ("LlamaForSequenceClassification", Head.SEQUENCE_CLASSIFIER, False),
        ("Qwen2ForRewardModel", Head.SEQUENCE_CLASSIFIER, False),
        ("Qwen2ForProcessRewardModel", Head.TOKEN_CLASSIFIER, False),
        ("LlamaForQuestionAnswering", Head.QUESTION_ANSWERING, False),
        ("LlamaForRanking", Head.OTHER, False),
    ],
)
def test_a_class_is_named_after_its_head(name, head, generates, folder):
    edit(folder / "config.json", architectures=[name])
    (folder / "generation_config.json").unlink()
    assert described(folder) == (head, generates, head is Head.SEQUENCE_CLASSIFIER)
    assert ("turn-end-not-stop" in [finding.rule for finding in check(folder).findings]) == generates


def test_an_unknown_class_generates_if_its_files_say_so(folder):
    edit(folder / "config.json", architectures=["LlamaForPoems"])
    assert described(folder)[0] is Head.LANGUAGE_MODEL
    (folder / "generation_config.json").unlink()
    edit(folder / "config.json", auto_map={"AutoModelForCausalLM": "poems.LlamaForPoems"})
    assert described(folder)[0] is Head.LANGUAGE_MODEL


@pytest.mark.thorough
def test_a_subclass_and_a_compiled_model_have_the_head_of_their_class():
    class Judge(transformers.LlamaForSequenceClassification):
        pass

    model = Judge(random_model("llama", transformers.AutoModel).config)
    assert described(model) == described(torch.compile(model)) == (Head.SEQUENCE_CLASSIFIER, False, True)


@pytest.mark.parametrize(
    ("auto_class", "task", "expected"),
    [
        (transformers.AutoModelForCausalLM, "CAUSAL_LM", (Head.LANGUAGE_MODEL, True, False)),
        (transformers.AutoModelForSequenceClassification, "SEQ_CLS", (Head.SEQUENCE_CLASSIFIER, False, True)),
        (transformers.AutoModelForSequenceClassification, None, (Head.SEQUENCE_CLASSIFIER, False, True)),
        (transformers.AutoModelForTokenClassification, "TOKEN_CLS", (Head.TOKEN_CLASSIFIER, False, False)),
    ],
)
def test_an_adapter_has_its_own_head_saved_or_loaded(auto_class, task, expected, folder):
    model, adapter = save_adapter(folder, auto_class, task)
    assert described(adapter) == described(model) == expected


@pytest.mark.thorough
def test_a_classifiers_adapter_is_treated_as_a_classifier_everywhere(folder, padwise, tmp_path):
    edit(folder / "generation_config.json", eos_token_id=EOS)
    _, adapter = save_adapter(folder, transformers.AutoModelForSequenceClassification, "SEQ_CLS")
    assert check(adapter, run=True).ok
    assert check_batch({"input_ids": [[5, 6], [7, 8]], "labels": [0, 1]}, adapter).ok
    with pytest.raises(ModelError, match="is a sequence classifier, and does not generate"):
        Generator(adapter)
    rows = write_rows(tmp_path / "rows.jsonl", [{"text": "a"}])
    assert "a row for each sequence" in padwise("pack", adapter, rows, "--max-length", 8, "-o", "out")[2]


def test_a_token_classifiers_adapter_gives_entities(folder):
    model, adapter = save_adapter(folder, transformers.AutoModelForTokenClassification, "TOKEN_CLS")
    saved, loaded = (Classifier(given, tuned=False).classify(["the user"])[0].entities for given in (adapter, model))
    assert saved
    assert [vars(each) for each in saved] == [pytest.approx(vars(each), abs=1e-4) for each in loaded]


@pytest.mark.thorough
@pytest.mark.parametrize(("base_labels", "labels"), [(2, 1), (2, 3)])
def test_an_adapters_head_has_its_own_size(base_labels, labels, folder, tmp_path):
    auto_class = transformers.AutoModelForSequenceClassification
    random_model("llama", auto_class, num_labels=base_labels, pad_token_id=300).save_pretrained(folder)
    base = auto_class.from_pretrained(folder, num_labels=labels, ignore_mismatched_sizes=True)
    tuned = peft.get_peft_model(base, peft.LoraConfig(task_type="SEQ_CLS")).eval()
    tuned.save_pretrained(tmp_path / "adapter")
    ids = transformers.AutoTokenizer.from_pretrained(folder)("the user", return_tensors="pt")["input_ids"]
    (found,) = Classifier(tmp_path / "adapter").classify(["the user"])
    assert found.logits == pytest.approx(tuned(ids).logits[0].tolist(), abs=1e-4)
