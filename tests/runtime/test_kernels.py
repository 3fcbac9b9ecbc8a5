import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny import random_model
from transformers import AutoModel

from padwise.runtime.kernels.flat_attention import attend_flat
from padwise.runtime.kernels.layers import Kernel, tune
from padwise.runtime.kernels.matmul import GELU, SWIGLU, times_unpacked
from padwise.runtime.kernels.packing import pack
from padwise.runtime.kernels.pointwise import gelu
from padwise.runtime.kernels.vectors import LANES
from padwise.runtime.loading import copy_sharing_weights


@given(
    st.integers(0, 70),
    st.sampled_from([1, 7, 64, 2000]),
    st.integers(1, 70),
    st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
)
def test_matmul(rows, inputs, outputs, stored):
    torch.manual_seed(0)
    x, weight, bias = torch.randn(rows, inputs), torch.randn(outputs, inputs).to(stored).float(), torch.randn(outputs)
    packed = pack([weight.numpy()], bias.numpy())
    if weight.numel() > 9:  # a few may fit in fewer bits by chance
        assert packed.panels.nbytes == len(packed.bias) * inputs * stored.itemsize
    found, expected = packed.times(x.numpy()), x.double() @ weight.double().T + bias
    assert np.allclose(found, expected.numpy(), atol=1e-5 * inputs**0.5 + 1e-6)
    assert np.array_equal(packed.times(x.numpy(), residual=found), 2 * found)
    assert np.array_equal(pack([weight.numpy()]).times(x.numpy()), times_unpacked(x.numpy(), weight.numpy()))


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("sizes", [[6 * LANES], [3 * LANES] * 2, [LANES, 5 * LANES], [5, 6 * LANES - 5]])
def test_layers_are_packed_side_by_side_or_as_a_gate_and_what_it_gates(sizes, stored):
    torch.manual_seed(0)
    x, weight, bias = torch.randn(3, 2000) / 40, torch.randn(6 * LANES, 2000).to(stored).float(), torch.randn(6 * LANES)
    parts, expected = [each.numpy() for each in weight.split(sizes)], x @ weight.T + bias
    assert np.allclose(pack(parts, bias.numpy()).times(x.numpy()), expected.numpy(), atol=1e-4)
    gate, gated = expected.chunk(2, 1)
    found = pack(parts, bias.numpy(), interleaved=True).times(x.numpy(), SWIGLU)
    assert np.allclose(found, (torch.nn.functional.silu(gate) * gated).numpy(), atol=1e-4)


@pytest.mark.thorough
@given(st.lists(st.integers(1, 70), min_size=1, max_size=4), st.sampled_from([5, 32, 72]))
def test_flat_attention(lengths, size):
    torch.manual_seed(0)
    parts, cu_seqlens = 2 * torch.randn(3, sum(lengths), 2, size), torch.tensor([0, *lengths]).cumsum(0).int()
    attend = torch.nn.functional.scaled_dot_product_attention
    expected = torch.cat([attend(*each.transpose(1, 2)).transpose(0, 1) for each in parts.split(lengths, dim=1)])
    assert torch.allclose(attend_flat(*parts, cu_seqlens, None), expected, atol=1e-4)


def test_activations_are_exact_to_float32_and_keep_nan():
    x = torch.cat([torch.linspace(-120, 120, 2**16 - 3), torch.tensor([-1e30, 1e30, torch.nan])])[None]
    # One panel passes its input on, and the other gives 1.
    weight, bias = (np.repeat(np.float32(each), LANES, 0) for each in ([[1], [0]], [0, 1]))
    layer = pack([weight], bias)
    silu, fused = (layer.times(x.T.contiguous().numpy(), then)[None, :, 0] for then in (SWIGLU, GELU))
    assert np.array_equal(fused, gelu(x.numpy()), equal_nan=True)
    for found, function in ((silu, torch.nn.functional.silu), (fused, torch.nn.functional.gelu)):
        assert np.allclose(found, function(x.double()).numpy(), rtol=1e-6, atol=1e-6, equal_nan=True)


@pytest.mark.parametrize(
    ("model_type", "swapped", "kept"),
    [
        ("llama", ["layers.0.mlp", "norm", "layers.0.self_attn.q_proj"], []),
        ("phi3", ["layers.0.mlp"], []),
        ("gemma2", ["norm", "layers.0.mlp.up_proj"], ["layers.0.mlp", "layers.0.mlp.act_fn"]),  # a tanh GELU is no SiLU
        ("cohere", ["layers.0.mlp"], ["norm"]),  # which takes the mean off
        ("gpt2", ["h.0.attn.c_attn"], ["ln_f"]),
        ("bert", ["encoder.layer.0.intermediate.intermediate_act_fn"], []),
    ],
)
def test_layers_are_swapped_by_what_they_compute(model_type, swapped, kept):
    model, ids = (
        random_model(model_type, AutoModel, intermediate_size=64, num_key_value_heads=2),
        torch.arange(5, 30)[None],
    )
    tune(twin := copy_sharing_weights(model))
    assert [isinstance(twin.get_submodule(name), Kernel) for name in swapped + kept] == [True] * len(swapped) + [
        False
    ] * len(kept)
    assert not any(isinstance(module, Kernel) for module in model.modules())
    with torch.inference_mode():
        assert torch.allclose(twin(ids)[0], model(ids)[0], atol=1e-4)
