import numpy as np
import pytest
import torch
import transformers
from hub_models import GPT2, MISTRAL, T5, reference
from hypothesis import given
from hypothesis import strategies as st

from padwise.runtime.generation.detokenizer import TextStream
from padwise.runtime.generation.request import SamplingParams
from padwise.runtime.generation.sampling import choose, weigh


@given(st.integers(0, 99), st.floats(0.1, 3), st.integers(1, 300), st.floats(0.01, 1), st.sampled_from([0, 0.01, 0.4]))
def test_the_odds_are_transformers(seed, temperature, top_k, top_p, min_p):
    logits = np.random.default_rng(seed).normal(0, 3, 200).astype(np.float32)
    warpers = transformers.LogitsProcessorList(
        [
            transformers.TemperatureLogitsWarper(temperature),
            transformers.TopKLogitsWarper(top_k),
            transformers.TopPLogitsWarper(top_p),
            transformers.MinPLogitsWarper(min_p),
        ]
    )
    ids, weights = weigh(logits, SamplingParams(temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p))
    expected = warpers(None, torch.tensor(logits[None]).double()).softmax(-1)[0]
    assert np.bincount(ids, weights / weights.sum(), 200) == pytest.approx(expected.numpy(), abs=1e-5)


def test_draws_follow_the_odds():
    logits, random = np.array([0, -np.inf, np.log(3), -np.inf], np.float32), np.random.default_rng(0)
    draws = [choose(logits, [], SamplingParams(temperature=1), random) for _ in range(4000)]
    assert np.bincount(draws) / 4000 == pytest.approx([0.25, 0, 0.75], abs=0.02)


@pytest.mark.parametrize("name", [GPT2, T5, MISTRAL])
@given(
    text=st.text("ab é🙂中\n", min_size=1, max_size=20),
    stops=st.lists(st.text("ab 🙂", min_size=1, max_size=3), max_size=1),
)
def test_streamed_text_is_the_whole_text_up_to_a_stop(name, model_named, text, stops):
    backend = reference(model_named(name)).backend_tokenizer
    ids, stream, pieces = backend.encode(text, add_special_tokens=False).ids, TextStream(backend.decode, stops), []
    for index, token in enumerate(ids, 1):
        if not stream.has_stopped:
            pieces.append(stream.push(token, is_last=index == len(ids)))
    whole = backend.decode(ids)
    assert "".join(pieces) == stream.text == (whole.partition(stops[0])[0] if stops else whole)
    assert stream.has_stopped == any(stop in whole for stop in stops)
    assert "\ufffd" not in stream.text
