"""The kernel needs CUDA. Without it, a stand-in that does as its documentation says is given the same arguments."""

from itertools import pairwise

import pytest
import torch
from alone import assert_same_gradients, difference, gradients, logits_alone, padded, with_unpadded_copy
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM
from zoo import SPAN, tiny_model

from padwise import PadwiseWarning
from padwise.runtime.unpad import varlen

ROWS = [list(range(10, 40)), [30], [*range(10, 30), 50, 51], list(range(60, 75))]
# Each model, and the windows of its layers.
MODELS = {
    "gpt2": (lambda: tiny_model("gpt2"), {(-1, 0)}),
    "bert": (lambda: tiny_model("bert", AutoModelForMaskedLM), {(-1, -1)}),
    "mistral": (lambda: tiny_model("mistral"), {(SPAN - 1, 0)}),
    "mistral without causality": (lambda: tiny_model("mistral", AutoModelForCausalLM, is_causal=False), {(SPAN, SPAN)}),
    "modernbert": (lambda: tiny_model("modernbert", AutoModelForMaskedLM), {(-1, -1), (SPAN // 2, SPAN // 2)}),
    "lfm2": (lambda: tiny_model("lfm2"), {(-1, 0)}),
    "gpt_oss": (lambda: tiny_model("gpt_oss"), set()),  # the kernel has no sinks
}
KERNEL = varlen.kernel
on_cuda = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")]


def as_documented(query, key, value, cu_queries, cu_keys, most_queries, most_keys, **options):
    on_meta = (each.to("meta") for each in (query, key, value, cu_queries, cu_keys))
    shape = KERNEL(*on_meta, most_queries, most_keys, **options).shape
    assert (most_queries, most_keys) == (cu_queries.diff().max(), cu_keys.diff().max())
    assert cu_queries.dtype == cu_keys.dtype == torch.int32
    (before, after), outputs = options["window_size"], []
    for queries, keys in zip(pairwise(cu_queries.tolist()), pairwise(cu_keys.tolist()), strict=True):
        # FlashAttention lines the last query up with the last key.
        distance = torch.arange(queries[0] - queries[1], 0)[:, None] - torch.arange(keys[0] - keys[1], 0)
        mask = ((distance <= before) | (before < 0)) & ((-distance <= after) | (after < 0))
        parts = (each.transpose(0, 1) for each in (query[slice(*queries)], key[slice(*keys)], value[slice(*keys)]))
        attend = torch.nn.functional.scaled_dot_product_attention
        outputs.append(attend(*parts, mask, scale=options["scale"], enable_gqa=options["enable_gqa"]))
    return torch.cat(outputs, 1).transpose(0, 1).reshape(shape)


def record_windows(monkeypatch, kernel):
    windows = []
    monkeypatch.setattr(
        varlen, "kernel", lambda *args, **rest: windows.append(rest["window_size"]) or kernel(*args, **rest)
    )
    return windows


@pytest.mark.thorough
@pytest.mark.parametrize("name", MODELS)
def test_the_call_describes_the_models_own_attention(name, monkeypatch):
    build, expected_windows = MODELS[name]
    (plain, model), batch = with_unpadded_copy(build()), padded(ROWS, "left")
    monkeypatch.setattr(varlen, "can_run", lambda *_: True)
    windows = record_windows(monkeypatch, as_documented)
    assert difference(model(**batch).logits[batch["attention_mask"] == 1], logits_alone(plain, ROWS)) < 1e-4
    assert set(windows) == expected_windows
    assert len(windows) <= model.config.num_hidden_layers


@pytest.mark.parametrize("is_right", [True, False])
def test_the_kernel_is_tested_when_autocast_first_reaches_it(is_right, monkeypatch, recwarn):
    def one_too_narrow(*args, window_size, **rest):
        return as_documented(*args, window_size=tuple(each - (each > 0) for each in window_size), **rest)

    plain, model = with_unpadded_copy(tiny_model("mistral"))
    monkeypatch.setattr(varlen, "_supports_kernel", lambda _: True)
    monkeypatch.setattr(varlen, "_kernel_agrees", varlen.cache(varlen._kernel_agrees.__wrapped__))
    windows, batch = record_windows(monkeypatch, as_documented if is_right else one_too_narrow), padded(ROWS)
    with torch.autocast("cpu", torch.bfloat16):
        found = model(**batch).logits[batch["attention_mask"] == 1]
    assert difference(found.float(), logits_alone(plain, ROWS)) < 0.1
    assert ((SPAN - 1, 0) in windows) == is_right
    assert any(each.category is PadwiseWarning for each in recwarn) != is_right


@pytest.mark.parametrize("precision", ["float32", "autocast", "float16"])
@pytest.mark.parametrize("name", [pytest.param(name, marks=on_cuda) for name in MODELS])
def test_on_cuda(name, precision, monkeypatch):
    build, expected_windows = MODELS[name]
    plain, model = (
        each.to("cuda", torch.half if precision == "float16" else None) for each in with_unpadded_copy(build())
    )
    batch = {key: value.cuda() for key, value in padded(ROWS, "left").items()}
    has_kernel = precision != "float32" and varlen._supports_kernel(model.device)
    assert not has_kernel or varlen._kernel_agrees(model.device)
    windows = record_windows(monkeypatch, KERNEL)
    with torch.autocast("cuda", torch.half, enabled=precision == "autocast"):
        found, expected = model(**batch).logits[batch["attention_mask"] == 1].float(), logits_alone(plain, ROWS).float()
    assert (found - expected).norm() < 0.03 * expected.norm()
    assert_same_gradients(gradients(model, found[:, 7].sum()), gradients(plain, expected[:, 7].sum()), 0.05)
    assert set(windows) == (expected_windows if has_kernel else set())


@pytest.mark.parametrize("model_type", [pytest.param(name, marks=on_cuda) for name in ("llama", "mistral")])
def test_no_layer_waits_for_the_gpu(model_type):
    _, model = with_unpadded_copy(tiny_model(model_type).to("cuda", torch.half))
    model.model.layers[0].register_forward_pre_hook(lambda *_: torch.cuda.set_sync_debug_mode("error"))
    model.model.norm.register_forward_pre_hook(lambda *_: torch.cuda.set_sync_debug_mode("default"))
    try:
        assert model(**{key: value.cuda() for key, value in padded(ROWS).items()}).logits.isfinite().all()
    finally:
        torch.cuda.set_sync_debug_mode("default")
