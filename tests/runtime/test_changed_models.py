"""An engine answers from a loaded model as it is at each call, and leaves it fit for training."""

import copy

import numpy as np
import peft
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import DEVICES, END, EOS, ours, random_model, save_weights, slow, training_arguments
from trainers import make_trainer
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    GenerationConfig,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)
from zoo import tiny_model

from padwise import Classifier, Embedder, Generator, Scorer, unpad
from padwise.runtime import snapshot

IDS = [3 + (11 * i * i) % 290 for i in range(70)]  # which fill some blocks of the prefix cache
BATCH = torch.tensor([IDS])


def decoder(model_type="llama", **changes):
    return random_model(model_type, AutoModelForCausalLM, **{"eos_token_id": [EOS, END]} | changes)


def with_lora(model):
    model = peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False, lora_dropout=0.5))
    model.add_adapter("other", peft.LoraConfig(init_lora_weights=False))
    return model


@torch.no_grad()
def own_output(model, ids=IDS):
    return copy.deepcopy(model).float().eval()(input_ids=torch.tensor([ids], device=model.device))[0][0].cpu()


def own_logprobs(model, ids=IDS):
    return own_output(model, ids)[:-1].log_softmax(-1)[range(len(ids) - 1), ids[1:]].numpy()


def next_logprob(generator, ids=IDS):
    return generator.generate([ids], 1, logprobs=0, stop_ids=[])[0].logprobs


def own_next_logprob(model, ids=IDS):
    return [own_output(model, ids)[-1].log_softmax(0)[: END + 1].max().item()]


def train(model, **options):
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 0.02, **options)
    model.train()(input_ids=BATCH.to(model.device))[0].square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


def mlp(model):
    return model.model.layers[0].mlp


def replace_weight(model):
    mlp(model).up_proj.weight = torch.nn.Parameter(mlp(model).up_proj.weight.flip(0))


CHANGES = {
    "fused step": lambda model: train(model, fused=True),
    "one number through data": lambda model: mlp(model).down_proj.weight.data[5, 7].add_(9),
    "foreach step": lambda model: train(model, foreach=True),
    "data assigned": lambda model: setattr(mlp(model).up_proj.weight, "data", mlp(model).gate_proj.weight.data * 2),
    "through numpy": lambda model: mlp(model).up_proj.weight.detach().numpy().sort(),
    "load_state_dict": lambda model: model.load_state_dict({k: v * 0.9 for k, v in model.state_dict().items()}),
    "replaced weight": replace_weight,
    "replaced layer": lambda model: setattr(mlp(model), "act_fn", torch.nn.Tanh()),
    "dropped layer": lambda model: model.model.layers.pop(1),
    "buffer": lambda model: model.model.rotary_emb.inv_freq.data.mul_(3),
    "hook": lambda model: mlp(model).register_forward_hook(lambda _, __, output: output * 2),
    "precision": lambda model: model.to(torch.bfloat16),
    "adapter added": with_lora,
}


@pytest.mark.parametrize(
    ("change", "tuned"),
    [
        *((name, True) if name.startswith(("fused", "one")) else slow(name, True) for name in CHANGES),
        *(slow(name, False) for name in ("fused step", "data assigned", "buffer")),
    ],
)
def test_generator_and_scorer_follow_the_model(change, tuned, folder):
    model = decoder()
    generator, scorer = (kind(model, tokenizer=folder, tuned=tuned) for kind in (Generator, Scorer))
    _, before = next_logprob(generator), scorer.score([IDS])[0].logprobs
    CHANGES[change](model)
    assert next_logprob(generator) == pytest.approx(own_next_logprob(model), abs=2e-4)
    assert scorer.score([IDS])[0].logprobs == pytest.approx(own_logprobs(model), abs=2e-4)
    assert np.abs(before - own_logprobs(model)).max() > 0.01


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::padwise.PadwiseWarning")
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("model_type", ["gpt2", "bloom", "lfm2"])
def test_each_kind_of_engine_follows_and_gives_the_bits_of_a_new_one(model_type, device):
    model = tiny_model(model_type, max_position_embeddings=128).to(device)
    generator = Generator(model, cache_gb=0.1)
    next_logprob(generator)
    train(model)
    assert next_logprob(generator) == next_logprob(Generator(model, cache_gb=0.1))
    assert next_logprob(generator) == pytest.approx(own_next_logprob(model), abs=1e-2)


@pytest.mark.parametrize("kind", [Embedder, slow(Classifier)])
def test_embedder_and_classifier_follow_the_model(kind, folder):
    model = random_model("bert", AutoModel if kind is Embedder else AutoModelForSequenceClassification)
    engine = Embedder(model, "cls", tokenizer=folder) if kind is Embedder else Classifier(model, tokenizer=folder)
    before = engine.run([{"input_ids": IDS}])[0].vector
    train(model)  # which leaves dropout on
    expected = own_output(model)[0] if kind is Embedder else own_output(model)
    assert engine.run([{"input_ids": IDS}])[0].vector == pytest.approx(expected.numpy(), abs=1e-4)
    assert np.abs(before - expected.numpy()).max() > 0.01
    assert model.training


@pytest.mark.slow
def test_lora_is_followed_when_trained_switched_scaled_disabled_and_merged(folder):
    model, seen = with_lora(decoder()), []
    scorer = Scorer(model, tokenizer=folder)

    def check():
        seen.append(scorer.score([IDS])[0].logprobs)
        assert seen[-1] == pytest.approx(own_logprobs(model), abs=2e-4)

    check()
    train(model, fused=True)
    check()
    model.set_adapter("other")
    check()
    with peft.helpers.rescale_adapter_scale(model, 0.3):
        check()
    with model.disable_adapter():
        check()
    assert len({round(sum(each), 2) for each in seen}) == 5
    for step in (model.merge_adapter, model.unmerge_adapter, model.merge_and_unload):
        step()
        check()
        assert seen[-1] == pytest.approx(seen[2], abs=1e-3)


@pytest.mark.slow
def test_a_compiled_model_is_followed(folder):
    model = decoder()
    scorer = Scorer(torch.compile(model, backend="eager"), tokenizer=folder, tuned=False)
    train(model)
    assert scorer.score([IDS])[0].logprobs == pytest.approx(own_logprobs(model), abs=2e-4)


@pytest.mark.slow
def test_the_configs_and_a_layers_plain_tensor_are_followed():
    model = decoder("mistral", vocab_size=END + 1, num_key_value_heads=2, sliding_window=None)
    mlp(model).gain = torch.ones(32)
    mlp(model).register_forward_hook(lambda module, _, output: output * module.gain)
    generator, seen = Generator(model, tuned=False), []
    for change in (lambda: None, lambda: setattr(model.config, "sliding_window", 5), lambda: mlp(model).gain.mul_(3)):
        change()
        seen += next_logprob(generator)
        assert seen[-1:] == pytest.approx(own_next_logprob(model), abs=2e-4)
    assert len({round(each, 2) for each in seen}) == 3
    model.generation_config.max_new_tokens = 3
    assert len(generator.generate([IDS], stop_ids=[])[0].token_ids) == 3
    model.generation_config = GenerationConfig(max_new_tokens=2)
    assert len(generator.generate([IDS], stop_ids=[])[0].token_ids) == 2


@pytest.mark.slow
def test_a_token_that_is_added_later_can_be_read_and_written(folder):
    tokenizer, model = AutoTokenizer.from_pretrained(folder), decoder(vocab_size=END + 1)
    generator = Generator(model, tokenizer=tokenizer)
    tokenizer.add_tokens(["quince"])
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model.lm_head = torch.nn.Linear(32, len(tokenizer))
    model.lm_head.bias.data[END + 1] = 50
    generator.add("quince", max_new_tokens=1)
    (update,) = generator.step()
    assert (update.completion.prompt_ids, update.text) == ([END + 1], "quince")


@pytest.mark.parametrize("way", ["stream", slow("step")])
def test_a_running_request_goes_on_from_the_new_weights(way):
    model = decoder(vocab_size=END + 1)
    generator, settings = Generator(model), {"max_new_tokens": 4, "logprobs": 0, "stop_ids": []}
    if way == "step":
        generator.add(IDS, **settings)
    updates = generator.stream([IDS], **settings) if way == "stream" else iter(lambda: generator.step()[0], None)
    first = next(updates)
    train(model, fused=True)
    assert [next(updates).logprob] == pytest.approx(own_next_logprob(model, IDS + first.token_ids), abs=2e-4)


def test_a_model_that_only_runs_is_not_opened_again_and_gives_the_same_bits():
    model = with_lora(decoder())
    generator = Generator(model)
    engine, before = generator._engine, next_logprob(generator)
    model.train()(input_ids=BATCH, labels=BATCH).loss.backward()
    with model.disable_adapter():
        model.generate(input_ids=BATCH, max_new_tokens=2)
    with torch.autocast("cpu"):
        assert next_logprob(generator) == before
    assert generator._engine is engine


@pytest.mark.slow
def test_an_engine_that_cannot_be_opened_again_raises_until_it_can():
    def without_memory(*_):
        raise MemoryError

    model = decoder(vocab_size=END + 1)
    generator = Generator(model)
    train(model)
    with model.register_forward_pre_hook(without_memory):
        for _ in range(2):
            with pytest.raises(MemoryError):
                next_logprob(generator)
    assert next_logprob(generator) == pytest.approx(own_next_logprob(model), abs=2e-4)


@pytest.mark.slow
@pytest.mark.parametrize("prepare", [unpad, lambda model: model])
@pytest.mark.parametrize("options", [{}, {"bf16": True, "gradient_checkpointing": True}])
def test_training_ends_at_the_same_weights_with_an_engine_in_a_callback(options, prepare, tmp_path, recwarn):
    class Sampling(TrainerCallback):
        def on_step_end(self, *_, model, **__):
            with torch.inference_mode():
                found.append(next_logprob(generator))
            weights.append(copy.deepcopy(model.state_dict()))

    plain, watched = (prepare(decoder(attention_dropout=0.3, vocab_size=END + 1)) for _ in range(2))
    generator, found, weights = Generator(watched), [], []
    for model, callbacks in ((plain, []), (watched, [Sampling()])):
        arguments = training_arguments(TrainingArguments, tmp_path, max_steps=3, learning_rate=0.01, **options)
        Trainer(model, arguments, train_dataset=[{"input_ids": IDS, "labels": IDS}], callbacks=callbacks).train()
    assert all(map(torch.equal, plain.parameters(), watched.parameters()))
    assert (len(found), generator.fallback, ours(recwarn)) == (3, None, [])
    for logprob, state in zip(found, weights, strict=True):
        (reference := decoder(vocab_size=END + 1)).load_state_dict(state)
        assert logprob == pytest.approx(own_next_logprob(reference), abs=2e-4)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::padwise.PadwiseWarning")
def test_a_model_that_rescales_itself_for_inference_keeps_its_weights(folder):
    model = decoder("rwkv", rescale_every=1, attention_hidden_size=32)
    with torch.no_grad():
        for weight in model.parameters():
            weight.normal_(0, 0.3)
    before = copy.deepcopy(model)
    found = Scorer(model, tokenizer=folder).score([IDS])[0].logprobs
    assert all(map(torch.equal, model.parameters(), before.parameters()))
    assert found == pytest.approx(own_logprobs(before), abs=2e-4)


def test_a_parameter_of_another_class_keeps_its_precision():
    class Tagged(torch.nn.Parameter):
        pass

    model = decoder()
    model.lm_head.weight = Tagged(model.lm_head.weight.data)
    assert Generator(model, dtype="bfloat16").generate([IDS], 1)[0].error is None
    assert model.lm_head.weight.dtype == torch.float32


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.integers(1, 70), st.integers(1, 70), st.integers(0, 69), st.booleans(), st.booleans())
def test_any_row_or_column_of_a_large_model_is_seen(rows, columns, index, is_row, is_transposed):
    layer = torch.nn.Module()
    values = torch.zeros(columns, rows).T if is_transposed else torch.zeros(rows, columns)
    layer.weight = torch.nn.Parameter(values.bfloat16().fill_(torch.nan))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(snapshot, "_SMALL_MODEL", 0)
        patch.setattr(snapshot, "_READING_SHARE", 0)
        seen = snapshot.Snapshot(layer)
        assert seen.is_current(thoroughly=True)
        (layer.weight.data[index % rows] if is_row else layer.weight.data[:, index % columns]).zero_()
        assert not seen.is_current(thoroughly=True)


@pytest.mark.parametrize("prepare", [lambda model: model, slow(unpad)], ids=["plain", "unpadded"])
def test_an_engine_runs_its_own_copy_under_trl_s_forward(prepare, folder, tmp_path):
    """SFTTrainer's `forward` is a closure over the model, which is still in training mode."""
    save_weights(folder, attention_dropout=0.5)
    model = prepare(AutoModelForCausalLM.from_pretrained(folder))
    make_trainer("SFT", model, AutoTokenizer.from_pretrained(folder), tmp_path / "run", max_steps=1).train()
    [score] = Scorer(model.train()).score([{"input_ids": IDS}])
    with torch.no_grad():
        expected = model.eval()(input_ids=BATCH).logits[0, :-1].log_softmax(-1)[range(len(IDS) - 1), IDS[1:]].sum()
    assert score.logprob == pytest.approx(expected.item(), rel=1e-4)
