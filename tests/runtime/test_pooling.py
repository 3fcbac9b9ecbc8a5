import copy
import json
import warnings

import numpy as np
import pytest
import torch
from hub_models import BERT, GPT2, MINILM, MPNET, RERANKER, SST2, reference
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from tiny import random_model
from transformers import AutoModel, AutoModelForSequenceClassification

from padwise import Classifier, Embedder, ModelError, PadwiseError, PadwiseWarning

TEXTS = [
    "The harbour was quiet, and the boats lay still.",
    "Yes!",
    "No?",
    "",
    " Où est la gare? ",
    "Yes!",
    "A long text. " * 140,
]


@pytest.mark.slow
@pytest.mark.parametrize("name", [MINILM, "intfloat/e5-small-v2", MPNET])
def test_equals_sentence_transformers(name):
    with pytest.warns(PadwiseWarning) as warned:
        found = Embedder(name, max_batch_tokens=32).embed(TEXTS)
    assert np.abs(found - SentenceTransformer(name).encode(TEXTS)).max() < 1e-4
    messages = " ".join(str(each.message) for each in warned)
    assert "1 of 7 texts were cut" in messages
    assert ("runs on batches of one text" in messages) == (name == MPNET)


@pytest.mark.thorough
@pytest.mark.parametrize("mode", ["cls", "max", "mean_sqrt_len_tokens", "weightedmean", "lasttoken", ("cls", "mean")])
def test_pooling_prompts_and_dense_layers(mode, tmp_path):
    for part in (reference(BERT), random_model("bert", AutoModel, vocab_size=30522)):
        part.save_pretrained(tmp_path / "bert")
    pooling = modules.Pooling(32, mode, include_prompt=False)
    layers = [
        modules.Transformer(str(tmp_path / "bert"), max_seq_length=24),
        pooling,
        modules.Dense(pooling.pooling_output_dimension, 8),
    ]
    theirs = SentenceTransformer(
        modules=layers, prompts={"query": "ask this: ", "document": "doc: "}, default_prompt_name="document"
    )
    theirs.save(str(tmp_path / "model"), create_model_card=False)
    ours = Embedder(tmp_path / "model")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", PadwiseWarning)
        for options in ({}, {"prompt_name": "query"}, {"prompt": ""}):
            assert np.abs(ours.embed(TEXTS, **options) - theirs.encode(TEXTS, **options)).max() < 1e-4
    with pytest.raises(PadwiseError, match="no prompt 'other'"):
        ours.embed(TEXTS, prompt_name="other")
    listed = json.loads((tmp_path / "model/modules.json").read_text())
    (tmp_path / "model/modules.json").write_text(json.dumps([*listed, {"type": "x.LSTM", "path": "3"}]))
    with pytest.raises(ModelError, match="LSTM"):
        Embedder(tmp_path / "model")


@pytest.mark.parametrize(
    ("model_type", "name", "pooling", "column"), [("bert", BERT, None, 0), ("gpt2", GPT2, "last", -1)]
)
def test_plain_models_compute_no_pad(model_type, name, pooling, column):
    model, texts, computed = random_model(model_type, AutoModel, vocab_size=50257), TEXTS[:3], []
    encoded = reference(name)(texts)["input_ids"]
    expected = torch.cat([model(torch.tensor([ids]))[0][:, column] for ids in encoded]).detach()
    embedder = Embedder(model, pooling, tokenizer=name)
    embedder._runner._model.get_input_embeddings().register_forward_hook(
        lambda _, ids, __: computed.append(ids[0].numel())
    )
    assert np.allclose(embedder.embed(texts), expected, atol=1e-4)
    assert computed == [sum(map(len, encoded))]
    assert embedder.embed([]).shape == (0, 32)
    with pytest.warns(PadwiseWarning, match="1 of 2 texts failed. At index 0"):
        assert np.isnan(embedder.embed([None, "a"])).all(1).tolist() == [True, False]


@pytest.mark.slow
def test_a_loaded_model_keeps_its_pooling_and_a_bad_row_fails_alone():
    embedder = Embedder(AutoModel.from_pretrained(MINILM), tokenizer=reference(MINILM))
    bad, good = embedder.run([{"input_ids": [5, 6], "token_type_ids": [0, 7]}, "Yes!"])
    assert "segment id 7" in bad.error
    assert np.abs(good.vector - SentenceTransformer(MINILM).encode("Yes!")).max() < 1e-4


def test_pooling_must_be_known():
    with pytest.raises(ModelError, match="--pooling"):
        Embedder(GPT2)


@pytest.mark.slow
@pytest.mark.parametrize("name", [SST2, RERANKER])
def test_scores_equal_transformers(name):
    model, classifier = AutoModelForSequenceClassification.from_pretrained(name), Classifier(name)
    texts = [("Where are the boats?", text) if name == RERANKER else text for text in TEXTS[:3]]
    assert classifier.fallback is None
    for text, found in zip(texts, classifier.classify(texts), strict=True):
        logits = model(**reference(name)([text], return_tensors="pt")).logits[0]
        assert found.logits == pytest.approx(logits.tolist(), abs=1e-4)
        assert found.scores == pytest.approx((logits if name == RERANKER else logits.softmax(0)).tolist(), abs=1e-4)
        assert found.label == model.config.id2label[logits.argmax().item()]


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("model_type", "settings", "is_flat"),
    [
        ("roberta", {}, True),
        ("albert", {}, True),
        ("modernbert", {"classifier_pooling": "mean"}, True),
        ("llama", {}, True),
        ("llama", {"pad_token_id": None}, False),
        ("deberta-v2", {}, False),
        ("fnet", {}, False),  # which no padding leaves alone
    ],
)
def test_other_heads(model_type, settings, is_flat):
    model, rows = (
        random_model(model_type, AutoModelForSequenceClassification, **settings),
        [[5, 6, 7], [9] * 12, [8, 6, 7]],
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", PadwiseWarning)
        classifier = Classifier(model, tokenizer=GPT2)
    found = [each.logits for each in classifier.classify([{"input_ids": ids} for ids in rows])]
    assert np.allclose(found, [model(torch.tensor([ids])).logits[0].tolist() for ids in rows], atol=1e-4)
    assert (classifier.fallback is None) == is_flat


@pytest.mark.thorough
def test_a_token_without_an_embedding_fails_alone():
    bad, good = Embedder(random_model("bert", AutoModel), "mean", tokenizer=GPT2).run(["hello", "a"])
    assert ("embeddings end at 319" in bad.error, good.error) == (True, None)


@pytest.mark.thorough
def test_a_short_text_does_not_change_the_model_for_a_long_one():
    """On a short input, BigBird swaps its sparse attention for the full one."""
    model = random_model("big_bird", AutoModel, block_size=2, num_random_blocks=1)
    short, long = [5, 6, 7], list(range(5, 65))
    with pytest.warns(PadwiseWarning, match="one text"):
        embedder = Embedder(model, "mean", tokenizer=GPT2)
    found = [embedder.embed([{"input_ids": ids}])[0] for ids in (short, long)]
    expected = [model(torch.tensor([ids]))[0][0].mean(0).tolist() for ids in (long, short)]
    assert np.allclose(found, expected[::-1], atol=1e-4)


DYNAMIC_ROPE = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*runs on")
@pytest.mark.parametrize("tuned", [True, False])
@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("big_bird", {"block_size": 4, "num_random_blocks": 1}),
        ("llama", {"max_position_embeddings": 32, "rope_parameters": DYNAMIC_ROPE}),
        ("falcon", {"max_position_embeddings": 32, "rope_parameters": DYNAMIC_ROPE}),
    ],
)
def test_a_longer_text_changes_no_shorter_one(model_type, settings, tuned):
    """These models compute otherwise past some length, which the self-test's few tokens do not reach."""
    model, rows = random_model(model_type, AutoModel, **settings), [list(range(5, 5 + n)) for n in (60, 47, 32, 9)]
    expected = [copy.deepcopy(model)(torch.tensor([ids]))[0][0].mean(0).tolist() for ids in rows]
    embedder = Embedder(model, "mean", max_length=64, tokenizer=GPT2, tuned=tuned)
    assert np.allclose(embedder.embed([{"input_ids": ids} for ids in rows]), expected, atol=1e-4)


@pytest.mark.slow
def test_a_head_that_would_be_random_is_refused():
    with pytest.raises(ModelError, match="no weights for classifier"):
        Classifier(MINILM)
