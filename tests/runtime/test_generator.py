import copy
import threading

import peft
import pytest
import torch
from hub_models import GPT2, MISTRAL, SMOL, reference
from tiny import END, EOS, START, chat, ours, random_model
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSeq2SeqLM

from padwise import Generator, ModelError, PadwiseError, PadwiseWarning, unpad

FLAN = "google/flan-t5-small"
TEXTS = ["Translate to German: the boats lay still under the fog.", "Yes!", "Name a colour.", "1, 2, 3,"] * 2
TEXTS = [f"{text} {'Now. ' * index}".strip() for index, text in enumerate(TEXTS)]
PROMPTS = [[3 + (7 * n + i * i) % 290 for i in range(1 + 5 * n % 67)] for n in range(20)]
PROMPTS += [PROMPTS[13] + [n] for n in range(5, 19)]  # which share a prefix
GROUPED = {"num_key_value_heads": 2, "head_dim": 8}
WINDOWED = GROUPED | {"sliding_window": 6}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
PAGED = {
    "qwen3": WINDOWED | {"use_sliding_window": True, "max_window_layers": 1},
    "mistral": WINDOWED | {"head_dim": 160, "sliding_window": 40},
    "gemma2": WINDOWED | {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0},
    "gemma3_text": WINDOWED,
    "phi3": WINDOWED,
    "gpt_oss": WINDOWED | EXPERTS,
}
PADDED = {
    "bloom": {},
    "recurrent_gemma": {"num_hidden_layers": 3, "lru_width": 32},
    "llama4_text": GROUPED | EXPERTS | {"attention_chunk_size": 64, "intermediate_size_mlp": 16},
    "bart": {
        "decoder_layers": 1,
        "decoder_attention_heads": 4,
        "encoder_ffn_dim": 32,
        "decoder_ffn_dim": 32,
        "forced_eos_token_id": None,
    },
}


def tiny(model_type="llama", **settings):
    auto = AutoModelForSeq2SeqLM if model_type == "bart" else AutoModelForCausalLM
    return random_model(
        model_type, auto, **(PAGED | PADDED).get(model_type, {}) | {"tie_word_embeddings": False} | settings
    )


def alone(model, ids, tokens, **settings):
    ids = torch.tensor([ids])
    output = model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=tokens, do_sample=False, **settings
    )
    return output[0, 1 if model.config.is_encoder_decoder else ids.shape[1] :].tolist()


def ids_of(completions):
    return [completion.token_ids for completion in completions]


def assert_equal_in_any_batch(model, prompts, expected, tokens, cache_tokens, **options):
    for settings in (
        {"max_batch_size": 1},
        {"max_batch_size": 7, "max_step_tokens": 19},
        {},
        {"cache_tokens": cache_tokens},
    ):
        generator = Generator(model, **settings, **options)
        assert ids_of(generator.generate(prompts, tokens, 0)) == expected
    return generator


@pytest.mark.slow
@pytest.mark.parametrize("name", [SMOL, GPT2])
def test_real_decoders_equal_transformers(name):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), reference(name)
    prompts = [chat(text) if name == SMOL else text for text in TEXTS]
    ids = [
        tokenizer.apply_chat_template(p, add_generation_prompt=True)["input_ids"]
        if name == SMOL
        else tokenizer.encode(p)
        for p in prompts
    ]
    expected = [alone(model, each, 10) for each in ids]
    generator = assert_equal_in_any_batch(model, prompts, expected, 10, 96)
    assert generator.fallback is None
    assert generator.generate(prompts[:1], 10)[0].text == tokenizer.decode(expected[0], skip_special_tokens=True)


@pytest.mark.slow
def test_flan_t5_equals_transformers_and_says_that_it_pads():
    model = AutoModelForSeq2SeqLM.from_pretrained(FLAN)
    expected = [alone(model, reference(FLAN).encode(text), 10) for text in TEXTS]
    with pytest.warns(PadwiseWarning, match="padded batches of similar length.*encoder-decoder"):
        assert_equal_in_any_batch(model, TEXTS, expected, 10, 96)


@pytest.mark.thorough
@pytest.mark.parametrize("model_type", PAGED)
def test_past_windows_on_the_kernel_and_the_portable_path(model_type):
    model = tiny(model_type)
    expected = [alone(model, ids, 36) for ids in PROMPTS[::2]]
    for tuned in (True, False):
        engine = assert_equal_in_any_batch(model, PROMPTS[::2], expected, 36, 160, tuned=tuned)._engine
        assert engine.model.is_tuned == tuned
        assert min(engine.scheduler.preemptions, engine.scheduler.reused_tokens) > 0
        assert engine.scheduler.block_manager.num_free_blocks == engine.scheduler.block_manager.num_blocks


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("model_type", "settings", "is_fused"),
    [
        ("qwen3", {}, True),
        ("llama", {"rope_parameters": LONG_ROPE | {"original_max_position_embeddings": 80}}, True),
        ("granite", {"logits_scaling": 1.001}, False),  # which only the model's own code applies
    ],
)
def test_a_plain_decoder_runs_without_its_own_code(model_type, settings, is_fused):
    model = tiny(model_type, intermediate_size=64, eos_token_id=None, **settings)
    generator = Generator(model, max_step_tokens=19)
    assert (generator._engine.model._decoder is not None) == is_fused
    for done in generator.generate(PROMPTS[::6], 4, logprobs=0):
        expected = model(torch.tensor([done.prompt_ids + done.token_ids[:-1]])).logits[0, -4:].log_softmax(-1)
        assert done.logprobs == pytest.approx(expected.amax(1).tolist(), abs=1e-4)


@pytest.mark.thorough
@pytest.mark.parametrize("model_type", PADDED)
def test_other_models_run_on_padded_batches(model_type):
    model = tiny(model_type)
    with pytest.warns(PadwiseWarning, match="runs on"):
        generator = Generator(model, 4)
    assert ids_of(generator.generate(PROMPTS[::3], 6)) == [alone(model, ids, 6) for ids in PROMPTS[::3]]


@pytest.mark.thorough
def test_lora_an_unpadded_model_and_half_precision_leave_the_model_as_it_was():
    model = unpad(peft.get_peft_model(tiny(), peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False))).train()
    generator, half = Generator(model), Generator(model, dtype="bfloat16")
    assert (generator.fallback, half.fallback, model.training, model.dtype) == (None, None, True, torch.float32)
    assert ids_of(generator.generate(PROMPTS[:4], 6)) == [alone(model, ids, 6) for ids in PROMPTS[:4]]
    exact, rounded = (each.generate(PROMPTS[:4], 1, logprobs=0) for each in (generator, half))
    assert [each.logprobs[0] for each in rounded] == pytest.approx([each.logprobs[0] for each in exact], abs=0.2)


@pytest.fixture(scope="module")
def model():
    return tiny(eos_token_id=None, max_position_embeddings=128)


@pytest.mark.thorough
def test_a_seeded_request_does_not_depend_on_its_batch_mates(model):
    settings = {"max_new_tokens": 20, "temperature": 1.0, "top_p": 0.9}
    together = ids_of(Generator(model, cache_tokens=128).generate(PROMPTS, seed=1, **settings))
    single = Generator(model, 1)
    assert together[::5] == [single.generate([ids], seed=1, **settings)[0].token_ids for ids in PROMPTS[::5]]
    rows = [{"input_ids": PROMPTS[0], "seed": seed} for seed in (1, 2, None, None)]
    first, *others = ids_of(single.generate(rows, **settings))
    assert first == together[0]
    assert len({tuple(ids) for ids in [first, *others]}) == 4


def test_penalty_logprobs_and_stop_ids(model):
    generator, prompt = Generator(model), PROMPTS[4]
    assert generator.generate([prompt], 30, repetition_penalty=3)[0].token_ids == alone(
        model, prompt, 30, repetition_penalty=3.0
    )
    (found,) = generator.generate([prompt], 5, logprobs=3)
    expected = model(torch.tensor([prompt + found.token_ids])).logits[0, -6:-1].log_softmax(-1)
    assert found.logprobs == pytest.approx(expected.amax(1).tolist(), abs=1e-4)
    assert [list(best) for best in found.top_logprobs] == expected.topk(3).indices.tolist()
    (stopped,) = generator.generate([prompt], 5, stop_ids=[found.token_ids[2]])
    assert (found.finish_reason, stopped.finish_reason, stopped.token_ids) == ("length", "stop", found.token_ids[:3])


def test_defaults_come_from_the_generation_config(folder):
    model = tiny(eos_token_id=EOS)
    model.generation_config.update(do_sample=True, temperature=0.5, top_p=0.8, max_new_tokens=3)
    with pytest.warns(PadwiseWarning) as warned:
        defaults = Generator(model, tokenizer=folder).defaults
    assert (defaults.temperature, defaults.top_k, defaults.top_p, defaults.max_new_tokens) == (0.5, 50, 0.8, 3)
    assert defaults.stop_ids == [EOS, END]
    assert ["<|im_end|>" in str(each.message) for each in ours(warned)] == [True]


@pytest.mark.thorough
def test_spare_rows_are_never_drawn_and_text_streams(folder):
    generator = Generator(tiny(eos_token_id=END), tokenizer=folder)
    settings = {"max_new_tokens": 60, "temperature": 50.0, "top_k": 0, "seed": 0, "stop_ids": []}
    updates = list(generator.stream([{"text": "the user", "seed": seed} for seed in range(20)], **settings))
    done = {update.request: update.completion for update in updates if update.completion}
    assert 295 < max(max(each.token_ids) for each in done.values()) <= END
    assert all("".join(u.text for u in updates if u.request == index) == each.text for index, each in done.items())
    stop = done[0].text[20:23]
    (stopped,) = generator.generate(["the user"], stop=stop, **settings)
    assert (stopped.text, stopped.finish_reason) == (done[0].text.partition(stop)[0], "stop")


def test_requests_come_and_go_while_others_run(model):
    generator, done = Generator(model, 2), {}
    kept, cancelled, waiting = (generator.add(ids, max_new_tokens=9) for ids in PROMPTS[:3])
    generator.step()
    other = threading.Thread(
        target=lambda: [generator.cancel(cancelled), generator.cancel(waiting), generator.cancel(99)]
    )
    other.start()
    other.join()
    assert generator.generate([PROMPTS[5]], 3)[0].token_ids == alone(model, PROMPTS[5], 3)
    abandoned = generator.stream(PROMPTS, max_new_tokens=9)
    next(abandoned)
    abandoned.close()
    while generator.is_busy:
        done |= {update.request: update.completion for update in generator.step() if update.completion}
    assert {key: (each.finish_reason, len(each.token_ids)) for key, each in done.items()} == {
        kept: ("length", 9),
        cancelled: ("cancelled", 1),
        waiting: ("cancelled", 0),
    }
    assert done[kept].token_ids == alone(model, PROMPTS[0], 9)
    assert (
        generator._engine.scheduler.block_manager.num_free_blocks
        == generator._engine.scheduler.block_manager.num_blocks
    )


def test_two_streams_take_turns(model):
    generator = Generator(model, 2)
    first, second = (generator.stream(prompts, max_new_tokens=5) for prompts in (PROMPTS[:3], PROMPTS[3:6]))
    updates = list(zip(first, second, strict=True))
    for side, prompts in enumerate((PROMPTS[:3], PROMPTS[3:6])):
        found = [[i for pair in updates if pair[side].request == n for i in pair[side].token_ids] for n in range(3)]
        assert found == [alone(model, ids, 5) for ids in prompts]
    assert not generator.is_busy


def test_one_seed_gives_other_prompts_other_draws(model):
    drawn = Generator(model).generate(PROMPTS[:6], 4, 1e6, top_k=0, seed=0)
    assert len(set(map(tuple, ids_of(drawn)))) == 6


def test_a_filter_without_a_temperature_samples(model):
    generator = Generator(model)
    filtered, sampled, idle, greedy = (
        ids_of(generator.generate(PROMPTS[:3], 6, seed=0, **settings))
        for settings in ({"top_p": 0.9}, {"top_p": 0.9, "temperature": 1}, {"top_p": 1, "top_k": 0}, {})
    )
    assert filtered == sampled != greedy == idle


@pytest.mark.slow
def test_an_encoder_with_sparse_attention_gets_no_pads():
    sizes = {"encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "decoder_layers": 1, "decoder_attention_heads": 4}
    model = random_model(
        "bigbird_pegasus", AutoModelForSeq2SeqLM, block_size=4, num_random_blocks=1, init_std=0.3, **sizes
    )
    prompts = [list(range(5, 5 + n)) for n in (60, 47, 9)]
    with pytest.warns(PadwiseWarning, match="runs on"):
        done = Generator(model).generate(prompts, 1, logprobs=0)
    for ids, each in zip(prompts, done, strict=True):
        start = torch.tensor([[model.config.decoder_start_token_id]])
        logits = copy.deepcopy(model)(torch.tensor([ids]), decoder_input_ids=start).logits
        assert each.logprobs == pytest.approx([logits.log_softmax(-1).max().item()], abs=1e-4)


@pytest.mark.thorough
def test_pads_do_not_count_towards_a_models_own_column_limit():
    model = tiny("llama4_text", floor_scale=24, attn_scale=5.0, no_rope_layer_interval=1)
    with pytest.warns(PadwiseWarning, match="runs on"):
        generator = Generator(model)
    assert ids_of(generator.generate(PROMPTS[:9], 6)) == [alone(model, ids, 6) for ids in PROMPTS[:9]]


def test_an_interrupted_step_leaves_no_stale_cache(model):
    generator = Generator(model, tuned=False)

    def interrupt(*_):
        raise KeyboardInterrupt

    with (
        generator._engine.model._model.model.layers[1].register_forward_pre_hook(interrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        generator.generate([PROMPTS[13]], 3)
    assert generator.generate([PROMPTS[13]], 3)[0].token_ids == alone(model, PROMPTS[13], 3)


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore:.*runs on padded")
@pytest.mark.parametrize("model_type", ["llama", "bloom"])
def test_a_failed_step_fails_only_the_requests_that_cause_it(model_type):
    model = tiny(model_type, eos_token_id=None)
    prompts = [PROMPTS[3], [5, 299, 6], PROMPTS[13], [299]]
    expected = [alone(model, ids, 5) for ids in prompts[::2]]

    def fail_at_299(_, inputs):
        if (inputs[0] == 299).any():
            raise MemoryError("no room")

    model.get_input_embeddings().register_forward_pre_hook(fail_at_299)
    generator = Generator(model, max_step_tokens=30)
    done = generator.generate(prompts, 5)
    assert ids_of(done[::2]) == expected
    assert {(each.finish_reason, each.error) for each in done[1::2]} == {("error", "the model fails on it (no room)")}
    assert not generator.is_busy


@pytest.mark.filterwarnings("ignore:.*runs on padded")
@pytest.mark.parametrize("model_type", ["llama", "bloom"])
def test_prompt_logprobs_are_transformers_also_after_a_cached_prefix(model_type):
    model, prompt = tiny(model_type, eos_token_id=None), PROMPTS[13]
    generator = Generator(model, max_step_tokens=20)
    generator.generate([prompt], 1)
    expected = model(torch.tensor([prompt])).logits[0, :-1].log_softmax(-1)
    first, _ = generator.stream([prompt], max_new_tokens=2, prompt_logprobs=2)
    assert first.prompt_logprobs[0] is None
    assert first.prompt_logprobs[1:] == pytest.approx(expected[range(len(expected)), prompt[1:]].tolist(), abs=1e-4)
    assert [list(top) for top in first.prompt_top_logprobs[1:]] == expected.topk(2).indices.tolist()
    whole, single = generator.generate([prompt, prompt[:1]], 0, prompt_logprobs=0)
    assert (whole.token_ids, whole.finish_reason, whole.prompt_logprobs) == ([], "length", first.prompt_logprobs)
    assert single.prompt_logprobs == [None]


def test_a_new_client_is_served_at_the_next_step_and_changes_no_result(model):
    generator, done = Generator(model, 4), {}
    many = [generator.add(ids, client="many", max_new_tokens=9) for ids in PROMPTS[:8]]
    generator.step()
    one = generator.add(PROMPTS[8], client="one", max_new_tokens=1)
    assert one in [update.request for update in generator.step() if update.completion]
    while generator.is_busy:
        done |= {update.request: update.completion for update in generator.step() if update.completion}
    assert ids_of(done[number] for number in many) == [alone(model, ids, 9) for ids in PROMPTS[:8]]


def model_that_says(token, **settings):
    model = tiny(**settings)
    model.lm_head = torch.nn.Linear(32, model.config.vocab_size)
    torch.nn.init.zeros_(model.lm_head.weight)
    model.lm_head.bias.data[token] = 9
    return model


@pytest.mark.thorough
def test_a_completion_keeps_its_first_space_and_a_reply_gets_none(model_named):
    tokenizer = reference(model_named(MISTRAL))
    model = model_that_says(tokenizer.convert_tokens_to_ids("▁two"), vocab_size=32000, bos_token_id=1)
    prompts = ["One 🦩", tokenizer.encode("One,"), [1], chat("One?")]
    done = Generator(model, tokenizer=tokenizer).generate(prompts, 2)
    assert [each.text for each in done] == [" two two", " two two", "two two", "two two"]


def test_a_stop_string_may_spell_a_special_token(folder):
    generator = Generator(model_that_says(START, eos_token_id=[EOS, END]), tokenizer=folder)
    stops = ["<|im_start|>", "<|im_start|>" * 2, "<|im_start|>user", "im_start"]
    done = generator.generate([{"text": "the user", "stop": stop} for stop in stops], 4)
    assert [(len(each.token_ids), each.finish_reason) for each in done] == [
        (1, "stop"),
        (2, "stop"),
        *[(4, "length")] * 2,
    ]
    assert {each.text for each in done} == {""}


def test_a_bad_row_fails_alone(model, folder):
    bad = {
        "empty": "",
        "context is 128": [5] * 128,
        "cache holds 64": [5] * 65,
        "outside 0 to 319": [320],
        "temperature is -1": {"text": "a", "temperature": -1},
        "temperature is 1000": {"text": "a", "temperature": 10**400},
        "max_new_tokens is '9'": {"text": "a", "max_new_tokens": "9"},
        "should be a text": None,
    }
    with pytest.warns(PadwiseWarning, match="stop ids"):
        generator = Generator(model, cache_tokens=64, tokenizer=folder)
    *failed, full = generator.generate([*bad.values(), [5] * 60], 9)
    assert [cause in each.error for cause, each in zip(bad, failed, strict=True)] == [True] * len(bad)
    assert {each.finish_reason for each in failed} == {"error"}
    assert (len(full.token_ids), full.finish_reason) == (5, "length")


@pytest.mark.thorough
def test_what_cannot_generate(model):
    with pytest.raises(ModelError, match="does not generate"):
        Generator(random_model("bert", AutoModel))
    for options in (
        {"device": "abacus"},
        {"device": "meta"},
        {"dtype": "int4"},
        {"cache_gb": 1e-9},
        {"max_batch_size": 0},
    ):
        with pytest.raises(PadwiseError, match=next(iter(options))):
            Generator(model, **options)
    with pytest.raises(PadwiseError, match="is a list"):
        Generator(model).generate("one prompt")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*runs on")
def test_the_self_test_leaves_sparse_attention_in_place():
    sparse = {"decoder_layers": 1, "decoder_attention_heads": 4, "block_size": 4, "num_random_blocks": 1}
    model = random_model("bigbird_pegasus", AutoModelForSeq2SeqLM, decoder_start_token_id=0, **sparse)
    prompt = [3 + 7 * i % 290 for i in range(64)]
    (done,) = Generator(model).generate([prompt], 1, logprobs=0)
    expected = model(torch.tensor([prompt]), decoder_input_ids=torch.tensor([[0]])).logits[0, 0].log_softmax(0).max()
    assert done.logprobs == pytest.approx([expected.item()], abs=1e-4)
