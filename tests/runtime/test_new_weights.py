"""An engine takes up new weights without being opened again, and then answers as one that is made anew."""

import copy
import gc
import weakref

import peft
import pytest
import torch
from tiny import END, EOS, random_model, slow, thorough, training_arguments
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)
from zoo import tiny_model

from padwise import Generator, Scorer, unpad

pytestmark = pytest.mark.filterwarnings("ignore::padwise.PadwiseWarning", "ignore:.gradient_checkpointing")

IDS = [3 + (11 * i * i) % 90 for i in range(70)]  # which fill some blocks of the prefix cache
PROMPTS = [IDS, IDS[:40], IDS[5:12]]
SETTINGS = {"max_new_tokens": 3, "temperature": 1, "seed": 0, "logprobs": 2, "stop_ids": []}


def dense(model_type="llama", **changes):
    settings = {"vocab_size": END + 1, "intermediate_size": 64, "eos_token_id": [EOS, END], "num_key_value_heads": 2}
    return random_model(model_type, AutoModelForCausalLM, **settings | changes)


def zoo(model_type, *auto_class):
    return tiny_model(model_type, *auto_class, max_position_embeddings=128)


def with_lora(model, **options):
    """Add an adapter whose B is zero, as it is when training starts."""
    return peft.get_peft_model(model, peft.LoraConfig(**{"target_modules": "all-linear"} | options))


def checkpointed(model):
    model.gradient_checkpointing_enable()
    return model


def train(model):
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 0.02)
    model.train()(input_ids=torch.tensor([IDS]), labels=torch.tensor([IDS])).loss.backward()
    optimizer.step()
    model.eval()


def answers(generator):
    done = generator.generate(PROMPTS, **SETTINGS)
    assert [each.error for each in done] == [None] * len(PROMPTS)
    return done


@torch.no_grad()
def assert_as_transformers(model, done):
    reference = copy.deepcopy(model).float().eval()
    for each in done:
        if reference.config.is_encoder_decoder:
            logits = reference(input_ids=torch.tensor([each.prompt_ids]), labels=torch.tensor([each.token_ids])).logits
        else:
            logits = reference(input_ids=torch.tensor([each.prompt_ids + each.token_ids[:-1]])).logits
        expected = logits[0, -3:].log_softmax(-1)[range(3), each.token_ids]
        assert each.logprobs == pytest.approx(expected.tolist(), abs=1e-3)


def assert_taken_up(model, changes, **options):
    generator = Generator(model, **options)
    engine, before = generator._engine, answers(generator)
    for change in changes:
        change(model)
        found = answers(generator)
        assert generator._engine is engine
        assert found != before
        assert_as_transformers(model, before := found)
    assert found == answers(Generator(model, **options))


MODELS = {
    "dense": dense,
    "tied": lambda: dense(tie_word_embeddings=True),
    "zero biases": lambda: dense("qwen2"),
    "norms less one": lambda: dense("gemma2", head_dim=8),
    "conv1d": lambda: zoo("gpt2"),
    "experts": lambda: zoo("qwen3_moe"),
    "convolutions": lambda: zoo("lfm2"),
    "recurrences": lambda: zoo("qwen3_next"),
    "lora": lambda: with_lora(dense()),
    "dora": lambda: with_lora(dense(), use_dora=True),
    "bfloat16": lambda: dense().bfloat16(),
    "once bfloat16": lambda: dense().bfloat16().float(),  # whose packed weights widen at the first step
    "unpadded": lambda: unpad(dense()),
    "checkpointed": lambda: checkpointed(dense()),
    "padded": lambda: zoo("bloom"),
    "padded in bfloat16": lambda: zoo("bloom").bfloat16(),
    "encoder-decoder": lambda: tiny_model("t5", AutoModelForSeq2SeqLM, decoder_start_token_id=0),
}


@pytest.mark.parametrize(
    ("kind", "tuned"),
    [
        *((kind, True) if kind == "dense" else slow(kind, True) for kind in MODELS),
        *(slow(kind, False) for kind in ("tied", "convolutions", "lora", "bfloat16")),
    ],
)
def test_steps_are_taken_up_with_the_bits_of_a_new_generator(kind, tuned):
    assert_taken_up(MODELS[kind](), [train, train], tuned=tuned, cache_tokens=512)


@pytest.mark.thorough
def test_each_way_to_write_weights_is_taken_up_with_a_cache_of_few_blocks():
    def scaled(model):
        return {name: 0.9 * each for name, each in model.state_dict().items()}

    changes = [
        lambda model: model.load_state_dict(scaled(model)),
        lambda model: model.load_state_dict(scaled(model), assign=True),
        lambda model: model.model.norm.weight.data.mul_(2),
        lambda model: setattr(model.lm_head.weight, "data", model.lm_head.weight.data.flip(0)),
        lambda model: model.model.rotary_emb.inv_freq.data.mul_(3),
    ]
    assert_taken_up(dense(), changes, cache_tokens=80, max_batch_size=1)


@pytest.mark.slow
def test_an_adapter_is_taken_up_when_merged_and_unmerged():
    def step_between_merges(model):
        model.unmerge_adapter()
        train(model)
        model.merge_adapter()

    model = with_lora(dense())
    assert_taken_up(
        model, [train, lambda _: model.merge_adapter(), step_between_merges, lambda _: model.unmerge_adapter()]
    )


def gated(model, part, *, mixes_tokens=False):
    """Give a part of each layer a gate that starts shut, behind which a test of that part sees nothing."""
    for layer in model.model.layers:
        module = layer.get_submodule(part)

        class Gated(type(module)):
            def forward(self, x):
                output = super().forward(x)
                return output + self.gate_bias.sum() * (output.roll(1, 1) if mixes_tokens else output.tanh())

        module.__class__, module.gate_bias = Gated, torch.nn.Parameter(torch.zeros(1))
    return model


def open_gates(model, width):
    for name, weight in model.named_parameters():
        if name.endswith("gate_bias"):
            weight.data.fill_(width)


@pytest.mark.parametrize("width", [0.5, thorough(1e-4)])
def test_a_kernel_that_passed_only_behind_a_shut_gate_is_dropped(width):
    assert_taken_up(gated(dense(), "mlp"), [lambda model: open_gates(model, width)])


@pytest.mark.thorough
def test_a_fused_decoder_that_passed_only_with_a_zero_bias_is_dropped():
    model = dense()

    class Biased(type(model)):
        def forward(self, input_ids, position_ids=None, **options):
            output = super().forward(input_ids, position_ids=position_ids, **options)
            output.logits = output.logits + self.logits_bias
            return output

    model.__class__ = Biased
    model.register_buffer("logits_bias", torch.zeros(END + 1))
    assert Generator(model)._engine.model._decoder is not None
    assert_taken_up(model, [lambda model: model.logits_bias.normal_()])


@pytest.mark.slow
@pytest.mark.parametrize(("width", "tuned"), [(0.5, True), (0.5, False), (1e-5, True)])
def test_a_model_that_comes_to_mix_its_sequences_is_no_longer_paged(width, tuned):
    model = gated(dense(), "mlp", mixes_tokens=True)
    generator = Generator(model, tuned=tuned)
    assert generator.fallback is None
    open_gates(model, width)
    assert answers(generator) == answers(Generator(model, tuned=tuned))
    assert "mixes neighbouring tokens" in generator.fallback


@pytest.mark.slow
def test_a_run_that_diverges_and_is_restored_gets_its_kernels_back():
    model = dense()
    generator, saved = Generator(model), copy.deepcopy(model.state_dict())
    before = answers(generator)
    model.model.layers[0].mlp.up_proj.weight.data[0] = torch.nan
    assert "not a number" in generator.generate([IDS], 1)[0].error
    model.load_state_dict(saved)
    assert answers(generator) == before
    assert (generator.fallback, generator.is_batch_invariant) == (None, True)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["dense", "convolutions", "padded"])
def test_running_and_waiting_requests_go_on_from_their_tokens_with_the_new_weights(kind):
    model = MODELS[kind]()
    generator = Generator(model, max_batch_size=2, max_step_tokens=50)
    engine, tokens = generator._engine, {generator.add(each, **SETTINGS): list(each) for each in PROMPTS}
    for _ in range(12):  # The longest prompt takes two steps, and would start again after each.
        for update in generator.step():
            with torch.no_grad():
                logits = model(input_ids=torch.tensor([tokens[update.request]])).logits[0, -1]
            assert update.logprob == pytest.approx(logits.log_softmax(0)[update.token_ids[0]].item(), abs=1e-3)
            tokens[update.request] += update.token_ids
        train(model)
    assert [len(each) - 3 for each in tokens.values()] == list(map(len, PROMPTS))
    assert generator._engine is engine


@pytest.mark.slow
@pytest.mark.parametrize("prepare", [unpad, with_lora])
def test_a_trainer_and_its_switches_do_not_open_the_model_again(prepare, tmp_path):
    class Sampling(TrainerCallback):
        def on_step_end(self, *_, **__):  # TRL's trainers switch so when they generate
            if len(engines) % 2:
                model.gradient_checkpointing_disable()
                model.config.use_cache = True
                model.eval()(input_ids=torch.tensor([IDS]), output_hidden_states=True)
            assert_as_transformers(model, answers(generator))
            engines.append(generator._engine)
            checkpointed(model.train()).config.use_cache = False

    model = prepare(dense())
    generator, engines = Generator(model), []
    arguments = training_arguments(TrainingArguments, tmp_path, max_steps=3, gradient_checkpointing=True)
    Trainer(model, arguments, train_dataset=[{"input_ids": IDS, "labels": IDS}], callbacks=[Sampling()]).train()
    assert engines == engines[:1] * 3


@pytest.mark.thorough
def test_a_change_to_the_structure_a_config_or_the_tokenizer_opens_the_model_again(folder):
    model, tokenizer = dense(vocab_size=320), AutoTokenizer.from_pretrained(folder)
    generator = Generator(model, tokenizer=tokenizer, tuned=False)
    changes = [
        lambda: setattr(model.generation_config, "top_k", 3),
        lambda: setattr(model.lm_head, "weight", model.model.embed_tokens.weight),
        lambda: model.model.norm.register_forward_hook(lambda _, __, output: 2 * output),
        lambda: tokenizer.add_tokens(["quince"]),
        lambda: setattr(tokenizer, "chat_template", "{% for m in messages %}{{ m.content }}{% endfor %}"),
    ]
    for change in changes:
        engine = generator._engine
        change()
        model.model.norm.weight.data.mul_(1.1)
        (done,) = generator.generate([[{"role": "user", "content": "quince"}]], 1)
        assert generator._engine is not engine
    assert (done.error, done.prompt_ids) == (None, [END + 1])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["dense", "convolutions", "padded"])
def test_a_scorer_takes_up_steps_with_the_bits_of_a_new_one(kind, folder):
    model = MODELS[kind]()
    scorer = Scorer(model, tokenizer=folder)
    encoder, before = scorer.encoder, scorer.score(PROMPTS)
    train(model)
    assert before != scorer.score(PROMPTS) == Scorer(model, tokenizer=folder).score(PROMPTS)
    assert scorer.encoder is encoder


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["unpadded", "convolutions", "lora"])
def test_the_old_copy_is_freed_without_waiting_for_the_garbage_collector(kind):
    model = MODELS[kind]()
    generator = Generator(model)
    gc.disable()
    try:
        for _ in range(2):
            old = weakref.WeakSet(generator._engine.model._model.modules())
            train(model)
            answers(generator)
            assert not old
    finally:
        gc.enable()


@pytest.mark.parametrize("tuned", [True, slow(False)])
def test_a_next_turn_computes_only_its_new_tokens_and_gets_the_result_of_a_new_generator(tuned):
    model = dense()
    generator = Generator(model, tuned=tuned)
    chats = [[*each.prompt_ids, *each.token_ids, 5, 6] for each in answers(generator)]
    scheduler = generator._engine.scheduler
    reused = scheduler.reused_tokens
    done = generator.generate(chats, **SETTINGS)
    assert scheduler.reused_tokens - reused == sum(len(chat) - 3 for chat in chats)
    assert_as_transformers(model, done)
    assert not tuned or done == Generator(model).generate(chats, **SETTINGS)
