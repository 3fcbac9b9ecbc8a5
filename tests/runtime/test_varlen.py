"""The kernel needs CUDA. Without it, what we would ask of it is held against the model's own masks."""

from itertools import pairwise

import pytest
import torch
from tiny import random_model
from transformers import AutoModel

from padwise import Collator, unpad
from padwise.runtime.unpad import varlen

IDS = [list(range(5, 25)), [30], list(range(40, 51))]
WINDOWED = {"num_key_value_heads": 2, "head_dim": 8, "sliding_window": 4}
# Each model's settings, and the windows of its layers.
MODELS = {
    "gpt2": ({}, {(-1, 0)}),
    "bert": ({}, {(-1, -1)}),
    "mistral": (WINDOWED, {(3, 0)}),
    "modernbert": ({"local_attention": 4}, {(-1, -1), (2, 2)}),
    "gemma2": (WINDOWED, set()),  # the kernel has no soft cap
}


def flat_and_alone(model):
    alone = torch.cat([model(torch.tensor([ids], device=model.device))[0][0] for ids in IDS])
    batch = Collator(unpad(model), flat=True)([{"input_ids": ids} for ids in IDS])
    return lambda: model(**{key: batch[key].to(model.device) for key in ("input_ids", "position_ids")})[0][0], alone


@pytest.mark.parametrize("model_type", MODELS)
def test_the_call_describes_the_models_own_attention(model_type, monkeypatch):
    settings, expected_windows = MODELS[model_type]
    flat, alone = flat_and_alone(random_model(model_type, AutoModel, **settings))
    kernel, windows = varlen._kernel(), set()

    def as_documented(*arguments, **options):
        shape = kernel(*(each.to("meta") if torch.is_tensor(each) else each for each in arguments), **options).shape
        (before, after), cu_seqlens = options["window_size"], arguments[3].tolist()
        windows.add((before, after))
        outputs = []
        for start, end in pairwise(cu_seqlens):
            mask = torch.ones(end - start, end - start, dtype=torch.bool)
            mask = mask.triu(-before if before >= 0 else -end).tril(after if after >= 0 else end)
            parts = (each[start:end].transpose(0, 1) for each in arguments[:3])
            attend = torch.nn.functional.scaled_dot_product_attention
            outputs.append(attend(*parts, mask, scale=options["scale"], enable_gqa=options["enable_gqa"]))
        return torch.cat(outputs, 1).transpose(0, 1).reshape(shape)

    monkeypatch.setattr(varlen, "can_run", lambda *_: True)
    monkeypatch.setattr(varlen, "_kernel", lambda: as_documented)
    assert torch.allclose(flat(), alone, atol=1e-4)
    assert windows == expected_windows


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("model_type", MODELS)
def test_on_cuda(model_type):
    model = random_model(model_type, AutoModel, **MODELS[model_type][0]).half().cuda()
    flat, alone = flat_and_alone(model)
    results = [flat(), alone]
    gradients = [torch.autograd.grad(each[:, 0].sum(), model.get_input_embeddings().weight)[0] for each in results]
    for found, expected in (results, gradients):
        assert (found - expected).float().norm() < 0.03 * expected.float().norm()
