"""Prefixes in flat and packed batches, against each sequence alone, and what `savings` says of shared ones."""

import re
from functools import cache, partial, update_wrapper

import pytest
import torch
from alone import padded, with_unpadded_copy
from hub_models import SMOL
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import loss_alone, slow
from transformers import Trainer, TrainingArguments
from zoo import tiny_model

from padwise import Collator, PadwiseError, SafeTokenizer, savings, unpad

PROMPT = list(range(10, 26))
ROWS = [[*PROMPT, 40, 41, 42], [50, 51], [*PROMPT, *range(60, 70)], PROMPT[:5], [50, 51]]
EXAMPLES = [{"input_ids": ids, "labels": ids} for ids in ROWS]
LAYOUTS = {
    "flat": lambda model: Collator(model, flat=True)(EXAMPLES),
    "filled": lambda model: Collator(model, flat=True, pad_to=128)(EXAMPLES),
    "packed": lambda model: Collator(model)(
        [{"input_ids": sum(rows, []), "seq_lengths": list(map(len, rows))} for rows in (ROWS[:2], ROWS[2:])]  # noqa: RUF017
    ),
}
DROPS_REASONING = """{% for m in messages %}<|im_start|>{{ m.role }}
{% if loop.last and m.reasoning_content %}({{ m.reasoning_content }}) {% endif %}{{ m.content }}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""


def gradient(model):
    return torch.cat([each.grad.flatten() for each in model.parameters() if each.grad is not None])


def distinct(rows):
    return len({tuple(row[: end + 1]) for row in rows for end in range(len(row))})


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("model_type", ["llama", "lfm2", slow("gemma3_text"), slow("qwen3_5_text"), slow("gpt2")])
def test_the_loss_and_gradients_are_those_of_each_sequence_alone(model_type, layout):
    plain, model = with_unpadded_copy(tiny_model(model_type))
    expected = loss_alone(plain, EXAMPLES, backward=True)
    loss = model(**LAYOUTS[layout](model)).loss
    loss.backward()
    assert loss.item() == pytest.approx(expected, rel=1e-4)
    assert (gradient(model) - gradient(plain)).norm() < 1e-3 * gradient(plain).norm()
    assert savings(model).computed_tokens < savings(model).real_tokens


@cache
def llamas():
    return with_unpadded_copy(tiny_model("llama"))


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.lists(st.integers(5, 6), min_size=1, max_size=6), min_size=2, max_size=6))
@torch.no_grad()
def test_a_flat_batch_computes_each_distinct_token_once(rows):
    plain, model = llamas()
    before = savings(model).computed_tokens
    positions = [position for row in rows for position in range(len(row))]
    logits = model(
        torch.tensor([[each for row in rows for each in row]]), position_ids=torch.tensor([positions])
    ).logits
    assert torch.allclose(logits, torch.cat([plain(torch.tensor([row])).logits for row in rows], 1), atol=1e-4)
    assert savings(model).computed_tokens - before == distinct(rows)


@pytest.mark.parametrize("model_type", ["llama", "lfm2", slow("qwen3_5_text")])
def test_savings_counts_what_the_blocks_computed(model_type):
    model, counts = tiny_model(model_type), {}

    def counted(block, own, *args, **kwargs):
        counts[block] = counts.get(block, 0) + (args[0] if args else kwargs["hidden_states"]).shape[:-1].numel()
        return own(*args, **kwargs)

    for name, block in model.named_modules():
        if re.fullmatch(r"model.layers.\d+.(self_attn|linear_attn|conv|mlp|feed_forward)", name):
            block.forward = update_wrapper(partial(counted, block, block.forward), block.forward)
    unpad(model)
    counts.clear()
    model(**padded(ROWS))  # whose prefixes are too short to be worth a recurrence's extra call
    assert savings(model).computed_tokens == round(sum(counts.values()) / len(counts))
    assert (savings(model).computed_tokens == distinct(ROWS)) == (model_type == "llama")


def test_the_examples_of_a_chat_reach_one_batch(tmp_path):
    tok = SafeTokenizer(SMOL, chat_template=DROPS_REASONING)
    chats = [
        tok.encode_turns(
            [
                {"role": "user", "content": f"Is {number} prime?"},
                {"role": "assistant", "thinking": "It is odd.", "content": "No."},
                {"role": "user", "content": "And 97?"},
                {"role": "assistant", "thinking": "No factor is below 10.", "content": "Yes."},
            ]
        )
        for number in (91, 93, 95)
    ]
    model = unpad(tiny_model("llama", vocab_size=49152))
    arguments = TrainingArguments(
        tmp_path, per_device_train_batch_size=1, num_train_epochs=1, use_cpu=True, report_to="none", save_strategy="no"
    )
    trainer = Trainer(model, arguments, Collator(model, flat=True), train_dataset=chats)
    assert trainer.train().global_step == len(chats)
    ids = [[example.input_ids for example in chat] for chat in chats]
    assert savings(model).computed_tokens == sum(map(distinct, ids)) < savings(model).real_tokens
    trainer.data_collator = Collator(model)
    assert len(trainer.predict(chats[0] + chats[1]).predictions) == 4
    with pytest.raises(PadwiseError, match="Flatten the set"):
        trainer.predict(chats)
