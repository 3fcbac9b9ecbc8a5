"""On a CPU in float32, every engine gives a sequence the same bits alone and in any batch."""

from contextlib import contextmanager
from functools import cache, partial

import pytest
import torch
from hub_models import GPT2, MINILM, RERANKER, SMOL
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import slow, thorough
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification
from zoo import tiny_model

from padwise import Classifier, Embedder, Generator, Scorer

STEM = [10 + 7 * i % 280 for i in range(300)]
# Of lengths around the edges of a vector, a block and a hybrid model's piece. Half of them begin alike.
ROWS = [STEM[start:][:length] for length in (2, 5, 16, 31, 33, 50, 64, 97, 270) for start in (0, length % 7 + 1)]
BATCHES = st.lists(st.integers(0, len(ROWS) - 1), min_size=2, max_size=7)
SIZES = {"max_position_embeddings": 512, "intermediate_size": 64, "eos_token_id": None}


def tiny(model_type, auto_class):
    return tiny_model(model_type, auto_class, **SIZES)


def generator(model, tokens):
    def run(rows):
        done = engine.generate(rows, 4, 1.0, seed=0, logprobs=2)
        return [(each.token_ids, each.logprobs, each.top_logprobs) for each in done]

    engine = Generator(model, 4, max_step_tokens=tokens, cache_tokens=512)
    return engine, run


def scorer(model, tokens):
    engine = Scorer(model, max_step_tokens=tokens, tokenizer=None if isinstance(model, str) else GPT2)
    return engine, lambda rows: [each.logprobs for each in engine.score(rows)]


def embedder(model, tokens):
    options = {} if isinstance(model, str) else {"pooling": "mean", "tokenizer": GPT2}
    engine = Embedder(model, max_batch_tokens=tokens, max_length=300, **options)
    return engine, lambda rows: [each.vector.tolist() for each in engine.run({"input_ids": ids} for ids in rows)]


def classifier(model, tokens):
    engine = Classifier(model, max_batch_tokens=tokens, tokenizer=None if isinstance(model, str) else GPT2)
    return engine, lambda rows: [each.logits + each.scores for each in engine.classify({"input_ids": i} for i in rows)]


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def assert_same_bits(build, examples):
    """An engine is used again and again, so later batches find the prefixes of earlier ones in its cache."""
    build = cache(build)

    @cache
    def alone(index):
        with threads(1):
            return build(512)[1]([ROWS[index]])[0]

    @settings(max_examples=examples)
    @given(BATCHES, st.sampled_from([23, 400]), st.sampled_from([1, 2]))
    def holds(indexes, tokens, count):
        engine, run = build(tokens)
        with threads(count):
            found = run([ROWS[index] for index in indexes])
        assert (engine.is_batch_invariant, engine.fallback) == (True, None)
        assert found == [alone(index) for index in indexes]
        assert all(found)

    holds()


@pytest.mark.parametrize(
    ("engine", "model_type", "auto_class"),
    [
        (generator, "llama", AutoModelForCausalLM),
        thorough(generator, "qwen3_5_text", AutoModelForCausalLM),
        (scorer, "llama", AutoModelForCausalLM),
        (embedder, "bert", AutoModel),
        (classifier, "bert", AutoModelForSequenceClassification),
        slow(scorer, "qwen3_5_text", AutoModelForCausalLM),
        *(slow(embedder, name, AutoModel) for name in ("llama", "qwen3_5_text", "modernbert")),
        *(slow(classifier, name, AutoModelForSequenceClassification) for name in ("llama", "qwen3_5_text")),
        *(slow(generator, name, AutoModelForCausalLM) for name in ("gpt2", "qwen3_moe", "lfm2", "granitemoehybrid")),
    ],
)
def test_tiny_models(engine, model_type, auto_class):
    assert_same_bits(partial(engine, tiny(model_type, auto_class)), 12)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("engine", "name"), [(generator, SMOL), (scorer, SMOL), (embedder, MINILM), (classifier, RERANKER)]
)
def test_real_models(engine, name):
    assert_same_bits(partial(engine, name), 5)


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore:.*runs on")
def test_the_shortest_texts_keep_their_bits_where_experts_share_one_product():
    engine, run = embedder(tiny("llama4_text", AutoModel), 512)
    rows = [STEM[:1], STEM[5:8], STEM[:20]]
    assert (engine.is_batch_invariant, run(rows)) == (True, [run([each])[0] for each in rows])


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore:.*runs on")
def test_an_engine_says_where_it_cannot_promise_that():
    llama, bert = tiny("llama", AutoModelForCausalLM), tiny("bert", AutoModel)
    engines = [
        Generator(llama, dtype="bfloat16"),
        Generator(tiny_model("bloom")),
        Scorer(llama, tokenizer=GPT2, tuned=False),
        Embedder(bert, "mean", tokenizer=GPT2, tuned=False),
    ]
    assert [each.is_batch_invariant for each in engines] == [False] * 4
