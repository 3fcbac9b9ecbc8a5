import numpy as np
import pytest
import torch
import transformers
from hub_models import GPT2, MISTRAL, T5, reference
from hypothesis import assume, given
from hypothesis import strategies as st
from tiny import DEVICES

from padwise.encoding.detokenizer import TextStream
from padwise.runtime.generation.device_sampling import choose_on_device
from padwise.runtime.generation.request import SamplingParams
from padwise.runtime.generation.sampling import NO_TOKEN, Draw, choose, choose_on_host, weigh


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


SETTINGS = st.builds(
    SamplingParams,
    temperature=st.sampled_from([0, 1e-30, 0.7, 1e6]),
    top_k=st.sampled_from([0, 1, 20, 500]),
    top_p=st.sampled_from([1, 0.9, 0.01]),
    min_p=st.sampled_from([0, 0.1, 1]),
    repetition_penalty=st.sampled_from([1, 1.7]),
)


@pytest.mark.parametrize("device", DEVICES)
@given(seed=st.integers(0, 99), settings=st.lists(SETTINGS, min_size=2, max_size=6))
def test_a_batch_on_the_device_draws_what_each_row_does_on_the_host(device, seed, settings):
    logits = 3 * torch.randn(len(settings), 200, generator=torch.Generator().manual_seed(seed))
    logits[:, -9:], logits[0, 5] = -torch.inf, torch.nan

    def draws():
        return [Draw(range(0, 210, 3), each, np.random.default_rng([seed, row])) for row, each in enumerate(settings)]

    expected = choose_on_host(logits, draws())
    assert [token == NO_TOKEN for token in expected] == [True] + [False] * (len(settings) - 1)
    assert choose_on_device(logits.to(device), draws()) == expected


@pytest.mark.parametrize("name", [GPT2, T5, MISTRAL])
@given(text=st.text("ab é🙂\n", min_size=2, max_size=12), cut=st.integers(1, 20))
def test_a_prompt_and_its_completion_join_to_the_whole_text(name, model_named, text, cut):
    backend = reference(model_named(name)).backend_tokenizer
    ids = backend.encode(f"a{text}", add_special_tokens=False).ids
    prompt, stream = backend.decode(ids[:cut]), TextStream(backend.decode, [], ids[:cut])
    assume("\ufffd" not in prompt)
    for token in ids[cut:]:
        stream.push(token)
    stream.push(None, is_last=True)
    assert prompt + stream.text == backend.decode(ids)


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
