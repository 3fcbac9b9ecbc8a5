"""An engine gives an error where it would otherwise answer another question, or give up on a model too soon."""

import pytest
import torch
from tiny import CHATML, END, EOS, chat, random_model, slow
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification
from zoo import tiny_model

from padwise import Classifier, Embedder, Generator, ModelError, Scorer

NO_SYSTEM = CHATML.replace("in messages", "in messages if m.role != 'system'")
WITH_SYSTEM = [{"role": "system", "content": "Answer in French."}, *chat("the user asks", "12 pears")]
WITH_IMAGE = chat([{"type": "image", "image": "cat.png"}, {"type": "text", "text": "What is it?"}], "A cat.")


def test_a_chat_that_would_lose_a_part_fails_alone(folder):
    model = random_model("llama", AutoModelForCausalLM, eos_token_id=[EOS, END])
    reward = random_model("llama", AutoModelForSequenceClassification)
    (folder / "chat_template.jinja").write_text(NO_SYSTEM)
    chats, options = [WITH_SYSTEM, WITH_IMAGE, WITH_SYSTEM[1:]], {"tokenizer": folder, "tuned": False}
    for lost, image, whole in (
        Generator(model, **options).generate(chats, 1),
        Scorer(model, **options).score(chats),
        Classifier(reward, **options).run(chats),
    ):
        assert "the chat template leaves out" in lost.error
        assert "has an image" in image.error
        assert whole.error is None


def test_a_reward_model_judges_no_chat_that_is_cut_unasked(folder):
    reward = random_model("llama", AutoModelForSequenceClassification, max_position_embeddings=32)
    long = chat("the user asks " * 20, "12 pears")
    assert "give max_length" in Classifier(reward, tokenizer=folder, tuned=False).run([long])[0].error
    assert Classifier(reward, max_length=32, tokenizer=folder, tuned=False).run([long])[0].cut_tokens > 0


@pytest.mark.slow
def test_a_model_whose_logits_depend_on_the_length_scores_nothing(folder):
    with pytest.raises(ModelError, match="how many"):
        Scorer(tiny_model("prophetnet"), tokenizer=folder)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("kind", "error"),
    [
        (Generator, torch.cuda.OutOfMemoryError("CUDA out of memory")),
        slow(Scorer, RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 9 bytes")),
        slow(Embedder, MemoryError()),
    ],
)
@pytest.mark.parametrize("stride", [7, slow(1)])
def test_a_lack_of_memory_at_any_call_of_a_self_test_is_raised(kind, error, stride, folder):
    def run_out(*_):
        calls.append(None)
        if len(calls) == failing:
            raise error

    auto, options = (AutoModel, {"pooling": "mean"}) if kind is Embedder else (AutoModelForCausalLM, {})
    model, calls, failing = random_model("llama", auto, eos_token_id=[EOS, END], num_hidden_layers=1), [], 0
    model.get_input_embeddings().register_forward_pre_hook(run_out)
    assert kind(model, tokenizer=folder, **options).fallback is None
    for failing in range(1, len(calls) + 1, stride):  # noqa: B007
        calls.clear()
        with pytest.raises(type(error)):
            kind(model, tokenizer=folder, **options)
