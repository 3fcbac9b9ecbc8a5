"""A hybrid model's sequences go on from each other's states, and still get the bits that they get alone."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import DEVICES, random_model, slow, write_chat_model
from transformers import AutoModelForCausalLM
from zoo import tiny_model

from padwise import Generator, Scorer
from padwise.runtime.paged.block_manager import BlockManager
from padwise.runtime.paged.model import PagedModel
from padwise.runtime.paged.scheduler import Scheduler
from padwise.runtime.paged.sequence import Sequence

IDS = torch.randint(10, 290, (900,), generator=torch.Generator().manual_seed(0)).tolist()
TYPES = ["lfm2", *map(slow, ["qwen3_5_text", "granitemoehybrid", "nemotron_h", "falcon_h1", "mamba2"])]


@pytest.fixture
def computed(monkeypatch):
    """A list that gets the number of tokens in each step."""
    counts, own = [], PagedModel.logits

    def counted(model, chunks, wanted):
        counts.append(sum(each.end - each.start for each in chunks))
        return own(model, chunks, wanted)

    monkeypatch.setattr(PagedModel, "logits", counted)
    return counts


def long_model(model_type):
    return tiny_model(model_type, **{} if model_type == "mamba2" else {"max_position_embeddings": 1024})


@torch.no_grad()
def logprobs_alone(model, ids):
    logits = model(torch.tensor([ids[:-1]], device=model.device)).logits[0]
    return logits.log_softmax(-1)[range(len(ids) - 1), ids[1:]].tolist()


@pytest.mark.thorough
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("model_type", TYPES)
def test_samples_of_one_prompt(model_type, device, computed):
    model = long_model(model_type).to(device)
    prompts = [*[IDS[:300]] * 3, IDS[:258], IDS[:258], IDS[:257], IDS[:290] + IDS[500:520], IDS[:2], IDS[:2], IDS[:1]]
    requests = [{"input_ids": each, "seed": seed} for seed, each in enumerate(prompts)]
    options = {"max_new_tokens": 3, "temperature": 1.0, "logprobs": 0, "stop_ids": []}
    generator = Generator(model, cache_gb=0.1)
    computed.clear()
    completions = generator.generate(requests, **options)
    assert sum(computed) < sum(map(len, prompts)) - 2 * 299
    for request, done in zip(requests, completions, strict=True):
        assert done.logprobs == pytest.approx(logprobs_alone(model, done.prompt_ids + done.token_ids)[-3:], abs=0.01)
        if device == "cpu":
            generator._engine.scheduler.restart()
            assert generator.generate([request], **options)[0].logprobs == done.logprobs


@pytest.mark.thorough
def test_a_later_call_goes_on_from_a_state_until_the_weights_change(computed):
    generator = Generator(model := tiny_model("lfm2"))
    for weights_change, expected in ((False, [39, 1]), (False, [1, 1]), (True, [39, 1])):
        model.model.layers[0].conv.in_proj.weight.data *= 1 + weights_change
        (done,) = generator.generate([IDS[:40]], 1, logprobs=0, stop_ids=[])
        assert done.logprobs == pytest.approx(logprobs_alone(model, IDS[:40] + done.token_ids)[-1:], abs=1e-3)
        assert computed[-2:] == expected


@pytest.mark.thorough
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("model_type", TYPES)
def test_answers_to_one_context(model_type, device, computed, tmp_path):
    model = long_model(model_type).to(device)
    pairs = [(IDS[:300], IDS[400 + n : 400 + 2 * n]) for n in (1, 2, 3, 30)]
    pairs += [(IDS[:257], [5, 6, 7]), (IDS[:257], [8]), (IDS[:1], IDS[1:280]), (IDS[:298], IDS[298:300] + IDS[402:404])]
    pairs += [(IDS[n : n + 3], IDS[:2]) for n in range(40)]
    items = [{"input_ids": context + answer, "labels": [-100] * len(context) + answer} for context, answer in pairs]
    scorer = Scorer(model, tokenizer=write_chat_model(tmp_path / "model"))
    computed.clear()
    scores = scorer.score(items)
    if scorer._paged.continues_prompts:
        assert sum(computed) < sum(len(each["input_ids"]) for each in items) - 4 * 299
    for item, (_, answer), score in list(zip(items, pairs, scores, strict=True))[:10]:
        assert score.logprobs == pytest.approx(logprobs_alone(model, item["input_ids"])[-len(answer) :], abs=3e-3)
        assert device != "cpu" or scorer.score([item])[0].logprobs == score.logprobs


@pytest.mark.thorough
def test_a_system_prompt_is_shared_at_any_size_of_step(computed):
    generator = Generator(long_model("lfm2"), max_step_tokens=100, tuned=False)
    if not generator._engine.model.continues_prompts:
        pytest.skip("this transformers goes on from a state only one token at a time")
    computed.clear()
    generator.generate([IDS[:500] + IDS[n : n + 10] for n in (600, 700, 800)], 1)
    assert sum(computed) == 510 + 2 * 30


@pytest.mark.thorough
@pytest.mark.parametrize("model_type", ["mamba", slow("falcon_mamba"), slow("jamba")])
def test_a_layer_that_forgets_its_state_is_found_while_its_weights_hide_that(model_type, tmp_path):
    trained = tiny_model(model_type)
    model = copy.deepcopy(trained)
    for name, weight in model.named_parameters():
        weight.data *= not name.endswith("x_proj.weight")
    scorer = Scorer(model, tokenizer=write_chat_model(tmp_path / "model"))
    model.load_state_dict(trained.state_dict())
    (score,) = scorer.score([{"input_ids": IDS[:40], "labels": [-100] * 30 + IDS[30:40]}])
    assert score.logprobs == pytest.approx(logprobs_alone(trained, IDS[:40])[-10:], abs=1e-4)


@pytest.mark.thorough
def test_a_saved_config_with_an_infinite_limit_opens(folder):
    (model := tiny_model("mamba2")).save_pretrained(folder)
    (score,) = Scorer(folder).score([IDS[:9]])
    assert score.logprobs == pytest.approx(logprobs_alone(model, IDS[:9]), abs=1e-4)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::padwise.PadwiseWarning")
def test_a_state_in_a_layer_itself_does_not_reach_the_next_request():
    sizes = {"num_hidden_layers": 3, "lru_width": 32, "attention_window_size": 16, "num_key_value_heads": 1}
    generator = Generator(model := random_model("recurrent_gemma", AutoModelForCausalLM, **sizes))
    for earlier in (IDS[:9], IDS[9:12]):
        generator.generate([earlier], 2)
        (done,) = generator.generate([[50]], 1, logprobs=0, stop_ids=[])
        assert done.logprobs == pytest.approx(logprobs_alone(copy.deepcopy(model), [50, *done.token_ids]), abs=1e-4)


def compute(chunks, memory, slots, size):
    """As a layer does. A state, and each place in the cache, holds the chunks that it came from, with their cuts."""
    for chunk in chunks:
        sequence = chunk.sequence
        before = chunk.resumes.of_layer[0] if chunk.resumes else slots[sequence.slot] if chunk.start else []
        slots[sequence.slot] = state = [*before, sequence.tokens[chunk.start : chunk.end]]
        if chunk.saves:
            chunk.saves.of_layer[0] = state
        for position in range(chunk.start, chunk.end):
            memory[sequence.blocks[position // size], position % size] = state
    for chunk in chunks:
        for place in range(chunk.start % size if chunk.copied_block is not None else 0):
            memory[chunk.sequence.blocks[chunk.start // size], place] = memory[chunk.copied_block, place]
    for chunk in chunks:
        state = slots[chunk.sequence.slot]
        expected = [state[: number + 1] for number, piece in enumerate(state) for _ in piece]
        assert [memory[chunk.sequence.blocks[each // size], each % size] for each in range(chunk.end)] == expected


# A prompt, how many tokens follow it, the step at which it arrives, and its client.
REQUESTS = st.tuples(
    st.lists(st.sampled_from([0, 0, 0, 1]), min_size=1, max_size=12),
    st.integers(1, 6),
    st.integers(0, 9),
    st.integers(0, 1),
)


@pytest.mark.thorough
@settings(max_examples=500)
@given(
    st.lists(REQUESTS, min_size=1, max_size=10),
    *(st.integers(1, most) for most in (4, 5, 13, 16)),
    st.sampled_from([0, 1, 3, 30]),
)
def test_every_request_is_cut_as_alone_and_every_block_comes_back(requests, size, batch, piece, budget, spare):
    blocks = -(-max(len(prompt) + new - 1 for prompt, new, *_ in requests) // size) + spare
    scheduler, memory, slots, live = Scheduler(BlockManager(blocks, size), batch, budget, piece), {}, {}, {}
    for step in range(10 + 18 * 18 * len(requests)):
        for prompt, new, arrival, client in requests:
            if arrival == step:
                live[sequence := Sequence(list(prompt), client)] = len(prompt) + new
                scheduler.add(sequence)
        chunks = scheduler.schedule()
        assert bool(chunks) == bool(live)
        compute(chunks, memory, slots, size)
        for sequence in [chunk.sequence for chunk in chunks if chunk.is_last]:
            tokens, last = sequence.tokens, sequence.prompt_length - 1
            pieces = [tokens[start : min(start + piece, last)] for start in range(0, last, piece)]
            assert slots[sequence.slot] == pieces + [[each] for each in tokens[last:]]
            tokens.append(0)
            if len(tokens) == live[sequence]:
                scheduler.remove(sequence)
                del live[sequence]
        if step > 9 and not live:
            break
    assert (live, scheduler.block_manager.num_free_blocks) == ({}, blocks)
