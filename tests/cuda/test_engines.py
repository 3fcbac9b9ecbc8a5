"""The engines on a GPU, against the same engine on a CPU or the plain model."""

import numpy as np
import pytest
import torch
from tiny import EOS, NEEDS_CUDA, write_chat_model
from transformers import (
    AutoModel,
    AutoModelForSeq2SeqLM,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
)
from zoo import tiny_model

from padwise import Classifier, Embedder, Generator, Scorer

pytestmark = [*NEEDS_CUDA, pytest.mark.filterwarnings("ignore::padwise.PadwiseWarning")]
TEXTS = ["the user asks and the assistant answers; then the system thinks.", "12 apples", "34 pears, and 12", "a"]
PRECISIONS = pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-3), ("float16", 0.03)])


@pytest.fixture
def tokenizer(tmp_path):
    return write_chat_model(tmp_path / "model")


def on_both(engine, model, dtype, **options):
    return engine(model, device="cuda", dtype=dtype, **options), engine(model, tuned=False, **options)


@PRECISIONS
@pytest.mark.parametrize(
    ("model_type", "pooling"), [("bert", "cls"), ("modernbert", "mean"), ("mpnet", "mean"), ("qwen3", "last")]
)
def test_embedder(model_type, pooling, dtype, tolerance, tokenizer):
    model = tiny_model(model_type, AutoModel)
    embedder, reference = on_both(Embedder, model, dtype, pooling=pooling, normalize=True, tokenizer=tokenizer)
    assert embedder.fallback == reference.fallback
    assert embedder.embed(TEXTS) == pytest.approx(reference.embed(TEXTS), abs=tolerance)
    assert model.device.type == "cpu"


@PRECISIONS
@pytest.mark.parametrize("auto_class", [AutoModelForSequenceClassification, AutoModelForTokenClassification])
@pytest.mark.parametrize("model_type", ["bert", "llama", "deberta-v2"])
def test_classifier(model_type, auto_class, dtype, tolerance, tokenizer):
    engines = on_both(Classifier, tiny_model(model_type, auto_class), dtype, tokenizer=tokenizer)
    found, expected = (np.concatenate([each.vector.ravel() for each in engine.run(TEXTS)]) for engine in engines)
    assert found == pytest.approx(expected, abs=tolerance)


@PRECISIONS
@pytest.mark.parametrize("model_type", ["t5", "bart"])
def test_encoder_decoders(model_type, dtype, tolerance, tokenizer):
    model = tiny_model(model_type, AutoModelForSeq2SeqLM, decoder_start_token_id=0, eos_token_id=EOS)
    pairs = [(text, TEXTS[1]) for text in TEXTS]
    found, expected = (each.score(pairs) for each in on_both(Scorer, model, dtype, tokenizer=tokenizer))
    assert [each.error for each in found] == [None] * len(pairs)
    assert [each.logprob for each in found] == pytest.approx([each.logprob for each in expected], rel=tolerance)
    found, expected = (
        each.generate(TEXTS, 3, logprobs=0) for each in on_both(Generator, model, dtype, tokenizer=tokenizer)
    )
    assert [each.logprobs[0] for each in found] == pytest.approx([each.logprobs[0] for each in expected], abs=tolerance)


def test_a_seed_draws_the_tokens_that_it_draws_on_a_cpu():
    settings = {"temperature": 0.8, "top_k": 50, "top_p": 0.9, "min_p": 0.01, "repetition_penalty": 1.2, "seed": 1}
    found, expected = (
        [done.token_ids for done in each.generate([[5, 6, 7], [8], list(range(10, 60))], 12, stop_ids=[], **settings)]
        for each in on_both(Generator, tiny_model("llama"), "float32", cache_gb=0.1)
    )
    assert found == expected


@pytest.mark.parametrize("dtype", [None, "float16"])
def test_new_weights_are_taken_up(dtype):
    model = tiny_model("llama").to("cuda")
    generator = Generator(model, cache_gb=0.1, dtype=dtype)
    for _ in range(2):
        (done,) = generator.generate([[5, 6, 7]], 1, logprobs=0, stop_ids=[])
        expected = model(torch.tensor([[5, 6, 7]], device="cuda")).logits[0, -1].log_softmax(-1).max().item()
        assert done.logprobs[0] == pytest.approx(expected, abs=0.03)
        for weight in model.parameters():
            weight.data += 0.1 * torch.randn_like(weight)


def peak_megabytes(function, *arguments):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    function(*arguments)
    return (torch.cuda.max_memory_allocated() - before) / 1e6


def test_scoring_takes_little_more_memory_than_a_steps_logits(tokenizer):
    model = tiny_model("llama", vocab_size=100_000, max_position_embeddings=4096).to("cuda", torch.bfloat16)
    rows = np.random.default_rng(0).integers(10, 300, (4, 4000)).tolist()
    assert peak_megabytes(Scorer(model, tokenizer=tokenizer).score, rows) < 1.5 * 4096 * 100_000 * 2 / 1e6


def test_one_long_text_does_not_widen_thousands_of_short_ones(tokenizer):
    model = tiny_model("bert", AutoModel, max_position_embeddings=4096).to("cuda", torch.half)
    rows = [[10] * 4000, *np.random.default_rng(0).integers(10, 300, (2000, 4)).tolist()]
    peak = peak_megabytes(Embedder(model, "mean", tokenizer=tokenizer).embed, [{"input_ids": row} for row in rows])
    assert peak < 0.2 * len(rows) * 4000 * model.config.hidden_size * 2 / 1e6
