"""Which attention kernels run. The report at the end of `make test-gpu` names them."""

import re
from contextlib import contextmanager

import pytest
import torch
from alone import padded
from tiny import NEEDS_CUDA, write_chat_model
from torch.profiler import ProfilerActivity, profile
from transformers import AutoModel
from zoo import tiny_model

from padwise import Embedder, Generator, Scorer, unpad

pytestmark = NEEDS_CUDA
ROWS = [list(range(10, 90)), list(range(10, 50)) + list(range(100, 120)), [200, 201, 202]]
HEADS = {"head_dim": 64, "num_key_value_heads": 2}


@pytest.fixture
def watching(record_property):
    """Gives a list that gets the attention operators that were called, and reports the GPU's kernels under them."""

    @contextmanager
    def watch():
        operators = []
        with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as profiler:
            yield operators
            torch.cuda.synchronize()
        names = [event.name for event in profiler.events()]
        operators += [name for name in names if re.match(r"torch_attn::|aten::_scaled_dot_product", name)]
        kernels = {found[0] for name in names if (found := re.search(r"flash_[fb]wd\w*|fmha\w+|cudnn\w*sdpa\w*", name))}
        record_property("kernels", ", ".join(sorted(set(operators)) + sorted(kernels)))

    return watch


@pytest.mark.parametrize("model_type", ["llama", "mistral"])
def test_training_makes_one_call_for_each_layer(model_type, watching):
    model = unpad(tiny_model(model_type, **HEADS)).to("cuda").train()
    batch = {name: value.to("cuda") for name, value in padded(ROWS).items()}

    def step():
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(**batch, labels=batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)).loss
        loss.backward()

    step()  # in which the kernel is tested
    with watching() as operators:
        step()
    layers = model.config.num_hidden_layers
    assert operators == ["torch_attn::_varlen_attn"] * layers + ["torch_attn::_varlen_attn_backward"] * layers


def test_generating_and_scoring_make_one_call_for_each_layer(watching, tmp_path):
    model = tiny_model("llama", **HEADS).to("cuda", torch.bfloat16)
    generator, scorer = Generator(model, cache_gb=0.1), Scorer(model, tokenizer=write_chat_model(tmp_path / "model"))
    with watching() as operators:
        generator.generate(ROWS, 3, stop_ids=[])
        scorer.score(ROWS)
    assert operators == ["torch_attn::_varlen_attn"] * 4 * model.config.num_hidden_layers


def test_embedding_makes_one_call_for_each_layer(watching, tmp_path):
    model = tiny_model("bert", AutoModel).to("cuda", torch.half)
    embedder = Embedder(model, "mean", tokenizer=write_chat_model(tmp_path / "model"))
    with watching() as operators:
        embedder.embed([{"input_ids": row} for row in ROWS])
    assert operators == ["torch_attn::_varlen_attn"] * model.config.num_hidden_layers


@pytest.mark.filterwarnings("ignore::padwise.PadwiseWarning")
def test_no_fallback_asks_cudnn_for_a_plan(watching):
    model = unpad(tiny_model("llama", attention_dropout=0.1, **HEADS).to("cuda", torch.bfloat16)).train()
    generator = Generator(tiny_model("llama4_text", **HEADS).to("cuda", torch.bfloat16))
    assert generator.fallback
    with watching() as operators:
        model(**{name: value.to("cuda") for name, value in padded(ROWS).items()}).logits.sum().backward()
        generator.generate(ROWS, 3, stop_ids=[])
    assert operators
    assert not any("cudnn" in name for name in operators)
    assert torch.backends.cuda.cudnn_sdp_enabled()
