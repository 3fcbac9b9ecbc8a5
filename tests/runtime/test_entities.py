"""A token classifier's entities, against transformers' pipeline."""

import pyarrow.parquet
import pytest
from hub_models import BERT
from tiny import random_model, save_encoder, slow, write_rows
from transformers import AutoModelForSequenceClassification, AutoModelForTokenClassification, AutoTokenizer, pipeline

from padwise import Classifier, PadwiseError

LABELS = dict(enumerate(["O", "B-PER", "I-PER", "I-LOC", "DATE"]))
TEXTS = ["Wolfgang Amadeus visited  Ouagadougou's ☃ café,\nunbelievably. ", "", " Hi", "Kiel and Oban. " * 9]


def assert_as_in_the_pipeline(found, expected, texts):
    for text, result, theirs in zip(texts, found, expected, strict=True):
        places = [(each.get("entity_group") or each["entity"], each["start"], each["end"]) for each in theirs]
        assert [(each.label, each.start, each.end) for each in result.entities] == places
        assert [each.score for each in result.entities] == pytest.approx([each["score"] for each in theirs], abs=1e-4)
        assert all(each.text == text[each.start : each.end] for each in result.entities)


@pytest.mark.filterwarnings("ignore:Tokenizer does not support real words", "ignore:. of 4 texts were cut")
@pytest.mark.parametrize(
    ("name", "side", "ways"),
    [
        (BERT, "right", [("simple", None), ("first", None), ("average", 5)]),
        slow(BERT, "left", [("none", None), ("max", None), ("simple", 0), ("first", 7)]),
        slow("FacebookAI/roberta-base", "right", [("none", None), ("first", None), ("simple", 3)]),
    ],
)
def test_entities_are_the_pipelines(name, side, ways):
    tokenizer = AutoTokenizer.from_pretrained(name, model_max_length=24, truncation_side=side)
    model = random_model("bert", AutoModelForTokenClassification, vocab_size=len(tokenizer), id2label=LABELS)
    theirs = pipeline("token-classification", model, tokenizer=tokenizer)
    for aggregation, stride in ways:
        ours = Classifier(
            model, max_length=24, tokenizer=tokenizer, aggregation=aggregation, stride=stride, tuned=False
        )
        assert ours.fallback is None
        expected = theirs(TEXTS, aggregation_strategy=aggregation, stride=stride)
        assert_as_in_the_pipeline(ours.classify(TEXTS), expected, TEXTS)


@pytest.mark.thorough
def test_a_long_text_loses_no_entity():
    tokenizer = AutoTokenizer.from_pretrained(BERT, model_max_length=24)
    model = random_model("bert", AutoModelForTokenClassification, vocab_size=len(tokenizer), id2label=LABELS)
    found = Classifier(model, tokenizer=tokenizer, tuned=False).classify(TEXTS)
    theirs = pipeline("token-classification", model, tokenizer=tokenizer)
    assert_as_in_the_pipeline(found, theirs(TEXTS, aggregation_strategy="simple", stride=6), TEXTS)
    assert found[3].entities[-1].start > len(TEXTS[3]) * 0.8


@pytest.mark.slow
def test_a_published_model():
    texts = ["My name is Wolfgang and I live in Berlin.", "Sylvain works at Hugging Face in Brooklyn."]
    expected = pipeline("ner", "dslim/bert-base-NER", aggregation_strategy="simple")(texts)
    assert_as_in_the_pipeline(Classifier("dslim/bert-base-NER").classify(texts), expected, texts)


@pytest.mark.thorough
def test_the_command_writes_entities(padwise, tmp_path):
    save_encoder(tmp_path / "model", AutoModelForTokenClassification, id2label=LABELS)
    texts = ["Ada [SEP] Oban", "Kiel " * 99]
    write_rows(tmp_path / "in.jsonl", [*({"text": text} for text in texts), {"input_ids": [5, 6]}])
    status, out, _ = padwise("classify", "model", "in.jsonl", "-o", "out.parquet", "--aggregation", "none")
    table = pyarrow.parquet.read_table(tmp_path / "out.parquet").to_pydict()
    expected = Classifier(tmp_path / "model", aggregation="none").classify(texts)
    assert (status, list(table)) == (1, ["index", "entities", "error"])
    assert table["entities"] == [*([pytest.approx(vars(each)) for each in row.entities] for row in expected), []]
    assert "could have spans" in table["error"][2]
    assert "passed the maximum length" not in out


@pytest.mark.parametrize(
    ("head", "options", "message"),
    [
        (AutoModelForSequenceClassification, {"stride": 2}, "is no token classifier"),
        (AutoModelForTokenClassification, {"stride": 6, "max_length": 6}, "lower stride"),
        (AutoModelForTokenClassification, {"aggregation": "last"}, "aggregation is 'none' or"),
    ],
)
def test_options_that_do_not_fit_are_refused(folder, head, options, message):
    with pytest.raises(PadwiseError, match=message):
        Classifier(random_model("bert", head), tokenizer=folder, tuned=False, **options)


def test_a_text_with_no_tokens_has_no_entities(folder):
    tagger = Classifier(random_model("bert", AutoModelForTokenClassification), tokenizer=folder, tuned=False)
    assert [(each.entities, each.error) for each in tagger.classify([""])] == [([], None)]
