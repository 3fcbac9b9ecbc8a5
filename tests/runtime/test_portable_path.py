"""Generating without the CPU kernels, as on a GPU."""

from itertools import pairwise

import pytest
import torch
from hub_models import GPT2
from tiny import DEVICES, NEEDS_CUDA, ours, slow
from torch.utils._python_dispatch import TorchDispatchMode
from zoo import SPAN, tiny_model

from padwise import Generator, PadwiseWarning, Scorer
from padwise.runtime.paged.flash_cache import FlashCache
from padwise.runtime.paged.torch_cache import TorchCache
from padwise.runtime.unpad import varlen

PROMPTS = [[10 + (7 * n + i * i) % 280 for i in range(1 + 37 * n % 300)] for n in range(10)]
PROMPTS += [[*PROMPTS[8], 5], [*PROMPTS[8][:270], 6]]  # which share a block, and more
KERNEL = varlen.kernel


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names.append(function.__name__)
        return function(*args, **kwargs or {})


def long_model(model_type, **changes):
    return tiny_model(model_type, max_position_embeddings=512, **changes)


def operations_of_a_step(model, sequences, **settings):
    generator = Generator(model, cache_tokens=4096, tuned=False)
    for n in range(sequences):
        generator.add(list(range(10 + n, 15 + 2 * n)), max_new_tokens=9, stop_ids=[], **settings)
    while len(generator.step()) < sequences:
        pass
    with Operations() as seen:
        assert len(generator.step()) == sequences
    return seen.names


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")  # its successor is not in older versions
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("model_type", ["llama", "lfm2"])
def test_a_step_takes_few_operations_however_many_sequences_it_has(model_type, device):
    kinds = {"layer_types": ["conv", "full_attention"] * 4} if model_type == "lfm2" else {}
    model = tiny_model(model_type, num_hidden_layers=8, **kinds).to(device)
    few, many = (operations_of_a_step(model, count) for count in (2, 32))
    assert few == many
    ids = torch.arange(10, 20, device=device).repeat(32, 1)
    with torch.inference_mode():
        cache = model(ids[:, 1:]).past_key_values
        with Operations() as theirs:
            model(ids[:, :1], attention_mask=torch.ones_like(ids), past_key_values=cache).logits.argmax(-1)
    assert len(many) <= 1.5 * len(theirs.names)
    sampled = {"temperature": 0.8, "top_p": 0.9, "repetition_penalty": 1.1, "logprobs": 2}
    assert operations_of_a_step(model, 2, **sampled) == operations_of_a_step(model, 32, **sampled)


def as_documented(query, keys, values, cu_queries, cu_keys, most_queries, most_keys, **options):
    """A stand-in for `varlen_attn` over pages, which needs CUDA. The real one checks the arguments."""
    lengths, tables = options["seqused_k"], options["block_table"]
    on_meta = {name: each.to("meta") if isinstance(each, torch.Tensor) else each for name, each in options.items()}
    tensors = (each.to("meta") for each in (query, keys, values, cu_queries, cu_keys))
    assert KERNEL(*tensors, most_queries, most_keys, **on_meta).shape == query.shape
    assert {each.dtype for each in (cu_queries, cu_keys, lengths, tables)} == {torch.int32}
    assert (most_queries, most_keys, keys.shape[1] % 256) == (cu_queries.diff().max(), lengths.max(), 0)
    (before, after), outputs = options["window_size"], []
    for (start, end), length, table in zip(pairwise(cu_queries.tolist()), lengths.tolist(), tables, strict=True):
        distance = torch.arange(start - end, 0)[:, None] - torch.arange(-length, 0)
        mask = ((distance <= before) | (before < 0)) & (-distance <= after)
        parts = (query[start:end], *(each[table].flatten(0, 1)[:length] for each in (keys, values)))
        attend, own = torch.nn.functional.scaled_dot_product_attention, (each.transpose(0, 1) for each in parts)
        outputs.append(attend(*own, mask, scale=options["scale"], enable_gqa=options["enable_gqa"]))
    return torch.cat(outputs, 1).transpose(0, 1)


def as_in_2_13(query, keys, values, cu_queries, cu_keys, most_queries, most_keys, *, block_table, **options):
    """With too little work for an A100 it splits the keys, and each sequence's result lands on the first rows."""
    sizes = (cu_queries, cu_keys, most_queries, most_keys)
    output = as_documented(query, keys, values, *sizes, block_table=block_table, **options)
    work = len(block_table) * query.shape[1] * -(-most_queries // 64)
    key_block = 256 if query.shape[2] <= 64 else 128 if query.shape[2] <= 128 else 64
    if options.get("num_splits") == 1 or work >= 0.8 * 2 * 108 or most_keys <= key_block:
        return output
    written = torch.zeros_like(output)
    for start, end in pairwise(cu_queries.tolist()):
        written[: end - start] = output[start:end]
    return written


def as_in_2_12(*args, block_table, num_splits=None, **options):
    if num_splits is not None:
        raise RuntimeError("num_splits requires FA3")
    return as_documented(*args, block_table=block_table, **options)


def splitting_whatever_it_is_told(*args, block_table, num_splits=None, **options):
    return as_in_2_13(*args, block_table=block_table, **options)


def splitting_and_refusing_to_be_told(*args, block_table, seqused_k, scale, window_size, enable_gqa):
    options = {"seqused_k": seqused_k, "scale": scale, "window_size": window_size, "enable_gqa": enable_gqa}
    return as_in_2_13(*args, block_table=block_table, **options)


def reading_pages_in_order(*args, block_table, **options):
    return as_documented(*args, block_table=block_table.sort().values if args[-1] > 256 else block_table, **options)


def use_kernel(monkeypatch, kernel):
    monkeypatch.setattr(varlen, "can_run", lambda *_: True)
    monkeypatch.setattr(varlen, "in_one_call", one_by_one)
    monkeypatch.setattr(varlen, "kernel", kernel)


def one_by_one(query, key, value, sizes, window, scale):
    """The self-test of flat rows has a stand-in of its own, in `unpad/test_varlen.py`."""
    return varlen._one_by_one(query, key, value, sizes[0].diff().tolist(), sizes[1].diff().tolist(), window, scale)


@torch.no_grad()
def assert_right(model, generator, tolerance, prompts=PROMPTS):
    for done in generator.generate(prompts, 4, logprobs=0, stop_ids=[]):
        ids = torch.tensor([done.prompt_ids + done.token_ids[:-1]], device=model.device)
        expected = model(ids).logits[0, -4:].float().log_softmax(-1).amax(-1)
        assert done.logprobs == pytest.approx(expected.tolist(), abs=tolerance)


@pytest.mark.thorough
@pytest.mark.parametrize(("model_type", "window"), [("llama", (-1, 0)), ("mistral", (SPAN - 1, 0))])
def test_a_layer_makes_one_paged_call(model_type, window, monkeypatch):
    def recorded(*args, seqused_k, block_table, **options):
        windows.append(options["window_size"])
        return as_documented(*args, seqused_k=seqused_k, block_table=block_table, **options)

    model, windows = long_model(model_type, num_key_value_heads=2), []
    use_kernel(monkeypatch, recorded)
    generator = Generator(model, max_step_tokens=200, tuned=False)
    assert_right(model, generator, 1e-3)
    for ids in PROMPTS:
        generator.add(ids, max_new_tokens=1)
    windows.clear()
    generator.step()
    assert windows == [window] * model.config.num_hidden_layers


@pytest.mark.thorough
@pytest.mark.parametrize("kernel", [as_in_2_13, slow(as_in_2_12)])
def test_small_batches_of_long_sequences_are_right_on_the_kernel(kernel, monkeypatch, recwarn):
    model = long_model("llama", num_key_value_heads=2)
    use_kernel(monkeypatch, kernel)
    assert_right(model, Generator(model, 3, tuned=False), 1e-3, PROMPTS[7:])
    rows = [PROMPTS[7], PROMPTS[8]]
    for ids, score in zip(rows, Scorer(model, tuned=False, tokenizer=GPT2).score(rows), strict=True):
        expected = model(torch.tensor([ids])).logits[0, :-1].log_softmax(-1)[range(len(ids) - 1), ids[1:]]
        assert score.logprobs == pytest.approx(expected.tolist(), abs=1e-3)
    assert not ours(recwarn)


@pytest.mark.parametrize(
    "kernel",
    [
        splitting_whatever_it_is_told,
        slow(splitting_and_refusing_to_be_told),
        slow(reading_pages_in_order),
        slow(lambda query, *_, block_table, **__: query),
    ],
)
def test_a_paged_kernel_that_is_wrong_is_not_used(kernel, monkeypatch):
    model = long_model("llama")
    use_kernel(monkeypatch, kernel)
    with pytest.warns(PadwiseWarning, match="paged attention fails a test"):
        generator = Generator(model, 3, tuned=False)
    assert_right(model, generator, 1e-3, PROMPTS[7:])


def test_a_kernel_that_runs_out_of_memory_has_not_failed_its_test(monkeypatch):
    def without_memory(*_, block_table, **__):
        raise torch.cuda.OutOfMemoryError("CUDA out of memory")

    use_kernel(monkeypatch, without_memory)
    with pytest.raises(torch.cuda.OutOfMemoryError):
        Generator(long_model("llama"), tuned=False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(
    "model_type", [pytest.param(each, marks=NEEDS_CUDA) for each in ("llama", "mistral", "gpt_oss")]
)
def test_on_cuda(model_type, dtype):
    model = long_model(model_type).to("cuda", dtype)
    generator = Generator(model, max_step_tokens=200, cache_gb=0.1)
    assert type(generator._engine.model.cache) is (FlashCache if FlashCache.fits(model.device, dtype) else TorchCache)
    assert_right(model, generator, 1e-3 if dtype == torch.float32 else 0.1)


@pytest.mark.parametrize("sequences", [pytest.param(each, marks=NEEDS_CUDA) for each in (1, 2, 5)])
@pytest.mark.parametrize("head_dim", [64, 128, 256])
def test_small_batches_on_the_cuda_kernel(sequences, head_dim):
    model = long_model("llama", num_key_value_heads=2, head_dim=head_dim).to("cuda", torch.half)
    if not FlashCache.fits(model.device, model.dtype):
        pytest.skip("this torch or this GPU has no paged varlen_attn")
    generator = Generator(model, sequences, cache_gb=0.1)
    assert type(generator._engine.model.cache) is FlashCache
    assert_right(model, generator, 0.1, PROMPTS[7:])
