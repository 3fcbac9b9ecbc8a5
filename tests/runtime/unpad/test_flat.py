import copy
import inspect
import pickle

import peft
import pytest
import torch
import transformers
from hub_models import BERT, GPT2, MODERNBERT, ROBERTA, SMOL, SST2, safe
from tiny import loss_alone, random_model, slow
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForMaskedLM
from zoo import tiny_model

from padwise import Collator, ModelError, PadwiseError, check_batch, unpad

TEXTS = ["The harbour was quiet, and the boats lay still under the fog. " * 6, "Yes!", "Where is the station?"]
IDS = [list(range(5, 25)), [30], [31, 32, 33], [34, 35, 36], list(range(40, 51))]
EXAMPLES = [{"input_ids": ids, "labels": ids} for ids in IDS]
GROUPED = {"num_key_value_heads": 2, "head_dim": 8}
WINDOWED = GROUPED | {"sliding_window": 4}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
DECODERS = {
    "llama": GROUPED,
    "qwen3": WINDOWED | {"use_sliding_window": True, "max_window_layers": 1},
    "mistral": WINDOWED,
    "gemma2": WINDOWED | {"attn_logit_softcapping": 0.5},
    "gemma3_text": WINDOWED,
    "phi3": WINDOWED,
    "gpt_oss": WINDOWED | EXPERTS,  # attention sinks
    "llama4_text": GROUPED | EXPERTS | {"attention_chunk_size": 4, "intermediate_size_mlp": 16},
    "opt": {"ffn_dim": 32, "word_embed_proj_dim": 32},  # whose head passes its base model by
}


def tiny(model_type="llama", **settings):
    return random_model(model_type, AutoModelForCausalLM, **DECODERS.get(model_type, {}) | settings)


def take_gradients(model):
    gradients = [weight.grad for weight in model.parameters() if weight.grad is not None]
    model.zero_grad()
    return gradients


def assert_trains_as_alone(model, examples, make_batch):
    """Unpads the model, after the reference has been taken with its own attention."""
    expected_loss, expected = loss_alone(model, examples, backward=True), take_gradients(model)
    loss = unpad(model)(**make_batch()).loss
    loss.backward()
    errors = [(found - each).norm() for found, each in zip(take_gradients(model), expected, strict=True)]
    assert loss.item() == pytest.approx(expected_loss, rel=1e-4)
    assert torch.stack(errors).norm() < 1e-3 * torch.stack([each.norm() for each in expected]).norm()


def assert_neighbour_is_unchanged(model, examples, task="causal"):
    batch, first = Collator(model, task, flat=True)(examples), len(examples[0]["input_ids"])
    with torch.no_grad():
        before = model(**batch).logits
        batch["input_ids"][0, :first] = 99
        after = model(**batch).logits
    assert (before - after)[0, :first].abs().max() > 0.01
    assert (before - after)[0, first:].abs().max() < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("name", [SMOL, GPT2, BERT, ROBERTA, SST2, MODERNBERT])
def test_real_models(name):
    task = "causal" if name in (SMOL, GPT2) else "mlm"
    model = (AutoModelForCausalLM if task == "causal" else AutoModelForMaskedLM).from_pretrained(
        name, dtype=torch.float32
    )
    if task == "causal":
        examples = [safe(name).encode_record({"question": text, "answer": TEXTS[2]}) for text in TEXTS]
    else:
        examples = [dict(safe(name).encode(text, TEXTS[1])) for text in TEXTS]
        for example in examples:
            example["labels"] = [each if index % 2 else -100 for index, each in enumerate(example["input_ids"])]
    assert len(examples[0]["input_ids"]) > 64  # ModernBERT's window
    assert_trains_as_alone(model, examples, lambda: Collator(model, task, flat=True)(examples))
    assert_neighbour_is_unchanged(model, examples, task)


@pytest.mark.thorough
@pytest.mark.parametrize(
    "model_type", [slow(name) if name in ("qwen3", "gemma3_text", "phi3") else name for name in DECODERS]
)
def test_windows_caps_and_sinks(model_type):
    model = tiny(model_type)
    assert_trains_as_alone(model, EXAMPLES, lambda: Collator(model, flat=True)(EXAMPLES))
    assert_neighbour_is_unchanged(model, EXAMPLES)


@pytest.mark.parametrize("options", [{}, {"pad_to": 99}, {"flat": True, "pad_to_multiple_of": 64}])
@pytest.mark.parametrize("boundaries", ["seq_lengths", "position_ids"])
def test_packed_rows(boundaries, options):
    model = tiny("gpt2", n_positions=20)  # so the pads of a row would not fit as one sequence
    rows = [
        {
            "input_ids": [each for ids in row for each in ids],
            boundaries: list(map(len, row))
            if boundaries == "seq_lengths"
            else [n for ids in row for n in range(len(ids))],
        }
        for row in (IDS[:3], IDS[3:])
    ]
    assert_trains_as_alone(model, EXAMPLES, lambda: Collator(model, **options)(rows))
    assert check_batch(Collator(model, **options)(rows), model, ignore="unchecked-batch").findings == []


def test_other_peoples_packed_batches():
    model = random_model("modernbert", AutoModel, local_attention=4)
    alone = torch.cat([model(torch.tensor([ids]))[0][0] for ids in IDS[2:]])
    ids, positions = torch.tensor([IDS[2] + IDS[3] + IDS[4]]), torch.tensor([[0, 1, 2, 0, 1, 2, *range(11)]])
    unpad(model)
    outputs = [
        model(ids, torch.ones_like(ids), positions),
        model.forward(input_ids=ids, position_ids=positions),
        model(ids, cu_seq_lens_q=torch.tensor([0, 3, 6, 17, 17])),
        model(inputs_embeds=model.get_input_embeddings()(ids), position_ids=positions),
    ]
    assert all(torch.allclose(output[0][0], alone, atol=1e-4) for output in outputs)
    ids, mask, positions = (torch.nn.functional.pad(each, (2, 3)) for each in (ids, torch.ones_like(ids), positions))
    assert torch.allclose(model(ids, mask, positions)[0][0, 2:-3], alone, atol=1e-4)


@pytest.mark.parametrize("reentrant", [False, True])
def test_lora_with_gradient_checkpointing(reentrant):
    model = tiny("mistral")
    (getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable)(
        {"use_reentrant": reentrant}
    )
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)).train()
    assert_trains_as_alone(model, EXAMPLES, lambda: Collator(model, flat=True)(EXAMPLES))
    assert model.training


def test_dropout_applies_in_training_only_and_leaks_nothing():
    model = unpad(tiny(attention_dropout=0.5))
    batch = Collator(model, flat=True)(EXAMPLES)
    assert model(**batch).loss == model(**batch).loss
    assert model.train()(**batch).loss != model(**batch).loss
    embedded = model.get_input_embeddings()(batch.pop("input_ids"))
    (gradient,) = torch.autograd.grad(model(inputs_embeds=embedded, **batch).logits[0, 20:].sum(), embedded)
    assert not gradient[0, :20].any()


@pytest.mark.thorough
def test_the_cost_grows_with_the_sequences_and_not_with_the_row():
    model = unpad(tiny("gemma2"), share_prefixes=False)  # whose attention is matrix products, which can be counted

    def operations(times):
        batch = Collator(model, flat=True)(EXAMPLES * times)
        with FlopCounterMode(display=False) as counter:
            model(**batch).loss.backward()
        return counter.get_total_flops()

    assert operations(8) == 8 * operations(1)


@pytest.mark.thorough
@pytest.mark.parametrize("model_type", ["gpt2", "mistral", "gemma2"])
def test_generating_and_saving_are_as_before(model_type, tmp_path):
    model = tiny(model_type)
    prompts = Collator(model, "generate")(EXAMPLES)
    settings = [
        {"max_new_tokens": 8},
        {"max_new_tokens": 8, "cache_implementation": "static", "disable_compile": True},
        {"max_new_tokens": 4, "use_cache": False},
    ]

    def results(folder):
        model.save_pretrained(tmp_path / folder)
        files = {file.name: file.read_bytes() for file in (tmp_path / folder).iterdir()}
        with_cache = model(**prompts, use_cache=True).logits.tolist()
        return with_cache, [model.generate(**prompts, **each).tolist() for each in settings], files

    before = results("before")
    assert unpad(unpad(model)) is model
    assert results("after") == before


def test_copies_stay_unpadded_and_use_their_own_weights():
    model = unpad(tiny())
    batch = Collator(model, flat=True)(EXAMPLES)
    expected, twin = model(**batch).loss, copy.deepcopy(model)
    torch.nn.init.zeros_(model.model.norm.weight)
    assert twin(**pickle.loads(pickle.dumps(Collator(twin, flat=True)))(EXAMPLES)).loss == expected


def test_half_precision_and_inference_mode():
    model = tiny().bfloat16()
    expected = loss_alone(model, EXAMPLES)
    with torch.inference_mode():
        assert unpad(model)(**Collator(model, flat=True)(EXAMPLES)).loss.item() == pytest.approx(expected, rel=0.01)


REFUSED = {
    "attention interface": lambda: random_model("mpnet", AutoModel),
    "takes no position_ids": lambda: tiny_model("bart"),
    "mixes neighbouring": lambda: random_model(
        "mobilebert", AutoModel, embedding_size=16, initializer_range=0.02
    ).bfloat16(),
    "results differ": lambda: random_model("esm", AutoModel, token_dropout=True, mask_token_id=4),  # scales by the row
    "by design": lambda: transformers.SiglipTextModel(transformers.SiglipTextConfig(num_hidden_layers=1)).eval(),
}


@pytest.mark.thorough
@pytest.mark.parametrize("reason", REFUSED)
def test_refuses_a_model_that_it_cannot_isolate_and_leaves_it_as_it_was(reason):
    model = REFUSED[reason]()
    attention = model.config._attn_implementation
    with pytest.raises(ModelError, match=reason):
        unpad(model)
    assert model.config._attn_implementation == attention
    assert not any("forward" in vars(module) or module._forward_hooks for module in model.modules())
    assert all(weight.grad is None for weight in model.parameters())
    with pytest.raises(PadwiseError, match=r"padwise\.unpad"):
        Collator(model, flat=True)


def test_refuses_a_model_whose_packed_results_differ():
    model = tiny("gpt2")
    model.transformer.wpe.register_forward_pre_hook(lambda _, args: torch.arange(args[0].shape[1])[None])
    with pytest.raises(ModelError, match="results differ"):
        unpad(model)


def test_an_images_positions_are_no_boundaries():
    rope = {"rope_type": "default", "mrope_section": [2, 1, 1], "rope_theta": 1e4}
    text = {
        "vocab_size": 320,
        "hidden_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 4,
        "rope_parameters": rope,
    }
    vision = {"depth": 1, "embed_dim": 16, "hidden_size": 32, "num_heads": 2}
    config = transformers.Qwen2VLConfig(
        text_config=text | {"num_key_value_heads": 2, "intermediate_size": 16}, vision_config=vision
    )
    model = transformers.Qwen2VLForConditionalGeneration(config).eval()
    positions = torch.tensor([[0, 1, 1, 1, 1, 3], [0, 1, 1, 2, 2, 3], [0, 1, 2, 1, 2, 3]])[:, None]
    batch = {"input_ids": torch.arange(5, 11)[None], "position_ids": positions}
    before = model(**batch).logits
    assert torch.equal(unpad(model)(**batch).logits, before)


def test_packed_positions_become_robertas_own_when_a_cache_is_asked_for():
    model, ids = tiny_model("roberta", AutoModelForMaskedLM), torch.tensor([[10, 11, 12], [13, 14, 15]])
    alone = model(ids).logits.flatten(0, 1)
    packed = unpad(model)(ids.view(1, -1), position_ids=torch.arange(3).repeat(1, 2), use_cache=True)
    torch.testing.assert_close(packed.logits[0], alone, atol=1e-4, rtol=1e-4)


def test_never_leaks_silently():
    model = unpad(tiny())
    batch = Collator(model, flat=True)(EXAMPLES)
    cache_argument = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    with pytest.raises(PadwiseError, match="share a cache"):
        model(**batch, **{cache_argument: transformers.DynamicCache()})
    with pytest.raises(PadwiseError, match="share a cache"):
        model.generate(**batch | {"use_cache": True}, max_new_tokens=2)
    with pytest.raises(PadwiseError, match="a row for each"):
        Collator(model, "generate", flat=True)
    model.set_attn_implementation("eager")
    with pytest.raises(PadwiseError, match="unpad again"):
        model(**batch)
    assert unpad(model)(**batch).loss.item() == pytest.approx(loss_alone(model, EXAMPLES), rel=1e-4)
    with pytest.raises(ModelError, match="Prompt tuning"):
        unpad(peft.get_peft_model(tiny(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)))


def test_adapters_that_peft_applies_row_by_row_refuse_packed_rows():
    ids, positions = torch.tensor([[5, 6, 20, 21, 5, 6, 7, 8]]), torch.tensor([[0, 1, 2, 3] * 2])

    def adapted(**settings):
        config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["v_proj"], init_lora_weights=False, **settings)
        return unpad(peft.get_peft_model(tiny(), config).eval())

    with pytest.raises(PadwiseError, match="row by row"):
        adapted(alora_invocation_tokens=[7, 8])(input_ids=ids, position_ids=positions)
    model = adapted()
    named = model(input_ids=ids, position_ids=positions, adapter_names=["default"]).logits
    assert torch.allclose(named, model(input_ids=ids, position_ids=positions).logits, atol=1e-5)
    with pytest.raises(PadwiseError, match="row by row"):
        model(input_ids=ids.repeat(2, 1), position_ids=positions, adapter_names=["default", "__base__"])


@pytest.mark.parametrize("model_type", ["mixtral", slow("qwen3_moe"), slow("jamba")])
def test_a_mask_that_numbers_sequences_does_not_weigh_the_auxiliary_loss(model_type):
    model, ids = tiny_model(model_type), torch.tensor([[5, 6, 7, 8], [20, 21, 22, 23]])
    expected = model(ids, output_router_logits=True)
    row, mask = torch.tensor([[*ids.flatten(), 0]]), torch.tensor([[1] * 4 + [2] * 4 + [0]])
    found = unpad(model)(row, attention_mask=mask, output_router_logits=True)
    assert torch.allclose(found.logits[0, :8], expected.logits.flatten(0, 1), atol=1e-4)
    assert found.aux_loss.item() == pytest.approx(expected.aux_loss.item(), rel=1e-5)
