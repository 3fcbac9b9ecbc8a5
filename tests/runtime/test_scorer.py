import math

import peft
import pytest
import torch
from hub_models import GPT2, MISTRAL, SMOL, T5, reference
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import END, EOS, chat, random_model
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer
from zoo import tiny_model

from padwise import Generator, ModelError, PadwiseError, PadwiseWarning, SafeTokenizer, Scorer
from padwise.runtime.scoring.windows import windows_of

STEM = [5 + 7 * i % 290 for i in range(70)]
ROWS = st.builds(
    lambda length, rest, unscored: (STEM[:length] + rest, unscored),
    st.integers(1, 70),
    st.lists(st.integers(5, 6), min_size=1, max_size=4),
    st.integers(0, 70),
)


def decoder(model_type="llama", **options):
    return random_model(model_type, AutoModelForCausalLM, **{"num_key_value_heads": 2} | options)


@torch.no_grad()
def logprobs(model, ids):
    """Of each token but the first."""
    return model(torch.tensor([ids])).logits[0].log_softmax(-1)[range(len(ids) - 1), ids[1:]].tolist()


def close_to(values):
    return pytest.approx(values, abs=1e-3)


@pytest.mark.parametrize("tuned", [True, False])
def test_any_rows_get_transformers_scores_and_each_beginning_is_computed_once(tuned, folder):
    model, tokens, logits = decoder("mistral", sliding_window=20), [], []
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, output: tokens.append(output.shape[1]))
    model.lm_head.register_forward_hook(lambda _, __, output: logits.append(output.shape[1]))
    scorer = Scorer(model, tokenizer=folder, max_step_tokens=50, tuned=tuned)

    @settings(max_examples=25)
    @given(st.lists(ROWS, min_size=1, max_size=40))
    def holds(rows):
        rows = [(ids, 1 + unscored % (len(ids) - 1)) for ids, unscored in rows]
        tokens.clear(), logits.clear()
        scores = scorer.score([{"input_ids": ids, "labels": [-100] * first + ids[first:]} for ids, first in rows])
        assert sum(tokens) == len({tuple(ids[:end]) for ids, _ in rows for end in range(1, len(ids))})
        read = {tuple(ids[:end]) for ids, first in rows for end in range(first, len(ids))}
        assert len(read) <= sum(logits) <= len(read) + len(logits)
        for score, (ids, first) in list(zip(scores, rows, strict=True))[-4:]:
            assert (score.token_ids, score.logprobs) == (ids[first:], close_to(logprobs(model, ids)[first - 1 :]))

    holds()


def test_a_pair_is_one_text_with_one_bos(model_named):
    tokenizer, model = reference(model_named(MISTRAL)), decoder(vocab_size=32000, bos_token_id=1)
    ids = tokenizer.encode("The harbour was quiet")
    assert tokenizer.convert_ids_to_tokens(ids) == ["<s>", "▁The", "▁har", "bour", "▁was", "▁quiet"]
    firsts = {
        "The harbour was quiet": 1,
        ("", "The harbour was quiet"): 1,
        ("The har", "bour was quiet"): 3,
        ("The harbour", " was quiet"): 4,
        ("The harbour ", "was quiet"): 4,
        ("The harbour was qu", "iet"): 5,  # a token that reaches into the continuation is part of it
    }
    *scores, spelled = Scorer(model, tokenizer=tokenizer, allow_control="<s>").score([*firsts, "<s> The harbour"])
    assert [each.token_ids for each in scores] == [ids[first:] for first in firsts.values()]
    assert [each.logprob for each in scores] == close_to([sum(logprobs(model, ids)[n - 1 :]) for n in firsts.values()])
    assert tokenizer.bos_token_id not in spelled.token_ids


def test_without_a_bos_only_an_empty_context_gets_one(folder):
    model, tokenizer = decoder(bos_token_id=301), reference(str(folder))
    ids = tokenizer.encode("the user asks")
    text, pair = Scorer(model, tokenizer=folder).score(["the user asks", ("", "the user asks")])
    assert text.logprobs == close_to(logprobs(model, ids))
    assert pair.logprobs == close_to(logprobs(model, [tokenizer.bos_token_id, *ids]))


def test_chats_and_rows_score_the_assistants_turns_with_their_ends(folder):
    model, tokenizer = decoder(), reference(str(folder))
    scorer, messages = Scorer(model, tokenizer=folder), chat("the user", "12 apples", "then", "<|im_end|>")
    (score,) = scorer.score([messages[:2]])
    ids = tokenizer.apply_chat_template(messages[:2])["input_ids"][:-1]
    assert tokenizer.decode(score.token_ids) == "12 apples<|im_end|>"
    assert score.logprobs == close_to(logprobs(model, ids)[-len(score.token_ids) :])
    assert scorer.score([messages])[0].token_ids.count(END) == 2
    rows = [
        {"prompt": "the user", "completion": "12 apples"},
        {"prompt": "the user", "chosen": "a", "rejected": "12 apples"},
    ]
    (own,), (chosen, rejected) = scorer.score_answers(rows)
    assert own == rejected == score != chosen
    assert "score_answers" in scorer.score(rows)[1].error


@given(st.sets(st.integers(1, 40), min_size=1), st.integers(2, 12), st.integers(1, 12), st.sampled_from([[], [0]]))
def test_windows_score_each_target_once_after_the_tokens_before_it(targets, length, stride, prefix):
    windows = list(windows_of(list(range(41)), sorted(targets), length, min(stride, length), prefix))
    assert [window.ids[each] for window in windows for each in window.targets] == sorted(targets)
    for ids, own, _ in windows:
        assert len(ids) == min(length, ids[-1]) + 1
        assert ids == prefix + list(range(ids[-1] + 1 - len(ids) + len(prefix), ids[-1] + 1))
        assert ids[own[0] - 1] == ids[own[0]] - 1
        assert own[0] > length - stride or ids[-1] <= length


def test_a_long_text_is_scored_in_windows(folder):
    model = decoder(max_position_embeddings=32)
    (score,) = Scorer(model, tokenizer=folder).score([STEM[:60]])
    expected = logprobs(model, STEM[:33]) + logprobs(model, STEM[16:49])[-16:] + logprobs(model, STEM[27:60])[-11:]
    assert (score.token_ids, score.logprobs) == (STEM[1:60], close_to(expected))


def test_models_that_cannot_be_paged_are_scored_one_by_one(folder):
    model = random_model("bloom", AutoModelForCausalLM)
    with pytest.warns(PadwiseWarning, match="one item at a time"):
        scorer = Scorer(model, tokenizer=folder)
    assert scorer.score([STEM])[0].logprobs == close_to(logprobs(model, STEM))


def test_a_model_that_sees_later_tokens_scores_nothing(folder):
    model = random_model("xlnet", AutoModelForCausalLM, d_head=8, d_inner=48)
    with pytest.raises(ModelError, match="sees the tokens"):
        Scorer(model, tokenizer=folder)
    with pytest.warns(PadwiseWarning, match="runs on"):
        generator = Generator(model)
    assert "sees the tokens" in generator.generate([STEM[:5]], 0, prompt_logprobs=0)[0].error


@pytest.mark.thorough
def test_an_encoder_decoder_scores_an_answer():
    sizes = {"d_kv": 8, "d_ff": 16, "num_decoder_layers": 1, "vocab_size": 32128}
    model = random_model("t5", AutoModelForSeq2SeqLM, pad_token_id=0, eos_token_id=1, decoder_start_token_id=0, **sizes)
    with pytest.warns(PadwiseWarning, match="encoder-decoder"):
        pair, text = Scorer(model, tokenizer=T5).score([("Name a colour.", "Dark red"), "Dark red"])
    loss = model(**reference(T5)("Name a colour.", text_target="Dark red", return_tensors="pt")).loss
    assert -pair.logprob / len(pair.token_ids) == close_to(loss.item())
    assert "Give it a pair" in text.error


def test_a_loaded_adapter_applies_or_is_refused(folder):
    def adapted(**settings):
        config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **settings)
        return peft.get_peft_model(decoder(), config).eval()

    model = adapted()
    assert Scorer(model, tokenizer=folder).score([STEM])[0].logprobs == close_to(logprobs(model, STEM))
    with pytest.raises(ModelError, match="decides at each call"):
        Scorer(adapted(alora_invocation_tokens=STEM[3:5]), tokenizer=folder)


def test_a_bad_item_fails_alone(folder):
    bad = {
        "no token to score": ("the user", ""),
        "a longer text": "a",
        "an assistant's turn": chat("the user"),
        "no answer": {"prompt": "the user"},
        "outside 0 to 319": [5, 320],
        "not shifted": {"input_ids": [5, 6, 7], "labels": [6, 7, 8]},
        "should be a text": None,
    }
    scorer = Scorer(decoder(), tokenizer=folder)
    *failed, good = scorer.score([*bad.values(), "the user"])
    assert [cause for cause, each in zip(bad, failed, strict=True) if cause not in each.error] == []
    assert all(math.isnan(each.logprob) for each in failed)
    assert (good.error, scorer.score([])) == (None, [])


@pytest.mark.thorough
def test_a_token_without_an_embedding_fails_alone():
    bad, good = Scorer(decoder(), tokenizer=GPT2).score(["hello world", "a a"])
    assert ("embeddings end at 319" in bad.error, good.error) == (True, None)


@pytest.mark.parametrize("options", [{"max_length": 10**6}, {"stride": 0}, {"stride": 9, "max_length": 8}])
def test_bad_options(options, folder):
    with pytest.raises(PadwiseError, match=next(iter(options))):
        Scorer(decoder(), tokenizer=folder, **options)


@pytest.mark.slow
def test_smollm2_equals_transformers():
    model, tokenizer = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32), reference(SMOL)
    pairs = [("The capital of France is", each) for each in (" Paris.", " Paris, of course.", " Rome.")]
    expected = [sum(logprobs(model, tokenizer.encode("".join(pair)))[4:]) for pair in pairs]
    assert [each.logprob for each in Scorer(model).score(pairs)] == close_to(expected)


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore::padwise.PadwiseWarning")
def test_an_encoder_decoder_with_a_chat_template_never_reads_its_answer(folder):
    model = tiny_model("t5", AutoModelForSeq2SeqLM, decoder_start_token_id=0, eos_token_id=EOS)
    model.save_pretrained(folder)
    tokenizer, messages = AutoTokenizer.from_pretrained(folder), chat("Hi", "Yes?", "the user asks", "12 apples")
    prompt = tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True)["input_ids"]
    answer = tokenizer("12 apples<|im_end|>")["input_ids"]
    example = SafeTokenizer(folder).encode_chat(messages)
    assert (example.input_ids, example.labels) == (prompt, answer)
    assert SafeTokenizer(folder).encode_chat(messages[:-1], add_generation_prompt=True).input_ids == prompt
    assert Generator(folder).generate([messages[:-1]], 1)[0].prompt_ids == prompt
    cut = SafeTokenizer(folder, max_length=len(prompt)).encode_chat(messages)
    assert (cut.input_ids, cut.labels) == (prompt, answer)

    pair = [tokenizer(each)["input_ids"] for each in ("the user asks", "12 apples")]
    scores = Scorer(folder).score([messages, ("the user asks", "12 apples")])
    for score, (ids, labels) in zip(scores, [(prompt, answer), pair], strict=True):
        loss = model(input_ids=torch.tensor([ids]), labels=torch.tensor([labels])).loss.item()
        assert score.logprob == pytest.approx(-loss * len(labels), rel=1e-4)
