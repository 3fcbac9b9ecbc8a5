"""Each key of a generation config that changes transformers' tokens changes padwise's too, or is refused."""

import pytest
import torch
from tiny import ours, random_model, slow
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM

from padwise import Generator, ModelError, PadwiseWarning

PROMPTS = [[7], [5, 9, 11, 5, 9], list(range(3, 20))]
STOP = 2


def decoder():
    """With so few tokens, it soon repeats itself or stops."""
    return random_model("llama", AutoModelForCausalLM, vocab_size=20)


def own_tokens(model, ids):
    output = model.generate(torch.tensor([ids]), attention_mask=torch.ones(1, len(ids)), max_new_tokens=12)
    return output[0, 1 if model.config.is_encoder_decoder else len(ids) :].tolist()


SOON_STOPPING = {"sequence_bias": [[[STOP], 30.0]]}


@pytest.mark.thorough
@pytest.mark.parametrize(
    "settings",
    [
        {"no_repeat_ngram_size": 2, "repetition_penalty": 1.3, "forced_eos_token_id": STOP, "min_new_tokens": 12},
        slow({"min_length": 9, **SOON_STOPPING}),
        slow({"min_new_tokens": 4, "min_length": 9, **SOON_STOPPING}),
        slow({"bad_words_ids": [[each, (each * 7) % 20] for each in range(20)] + [[each] for each in range(8, 14)]}),
        slow({"suppress_tokens": list(range(10)), "begin_suppress_tokens": list(range(10, 18))}),
        slow({"forced_bos_token_id": 4, "begin_suppress_tokens": list(range(5, 18))}),
        slow({"encoder_repetition_penalty": 3.0, "encoder_no_repeat_ngram_size": 2}),
        slow({"exponential_decay_length_penalty": (2, 3.0)}),
    ],
    ids="+".join,
)
def test_a_decoder_gives_transformers_tokens(settings, recwarn):
    model = decoder()
    before = [own_tokens(model, ids) for ids in PROMPTS]
    model.generation_config.update(**settings)
    found = [each.token_ids for each in Generator(model).generate(PROMPTS, 12)]
    assert found == [own_tokens(model, ids) for ids in PROMPTS] != before
    assert not ours(recwarn)


def summariser():
    sizes = {"decoder_layers": 1, "decoder_attention_heads": 4, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
    return random_model("bart", AutoModelForSeq2SeqLM, vocab_size=20, **sizes)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*runs on")
@pytest.mark.parametrize("start", [STOP, None])
def test_the_token_that_starts_an_answer_counts_as_repeated(start):
    """BART starts an answer with its EOS, so the penalty delays the end. A model that names no start has its BOS."""
    model = summariser()
    model.config.decoder_start_token_id = start
    model.generation_config.update(decoder_start_token_id=start, bos_token_id=STOP)
    model.final_logits_bias[0] = 30 + 10 * (torch.arange(20) == STOP)
    model.generation_config.update(repetition_penalty=3.0, forced_eos_token_id=None)
    found = [each.token_ids for each in Generator(model).generate(PROMPTS, 12)]
    assert found == [own_tokens(model, ids) for ids in PROMPTS] != [[STOP]] * len(PROMPTS)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*runs on")
def test_a_summariser_gives_transformers_tokens_and_a_forced_end_counts_as_a_cut():
    model = summariser()
    model.generation_config.update(min_length=13, no_repeat_ngram_size=2, forced_bos_token_id=0, num_beams=3)
    done = Generator(model).generate(PROMPTS, 12, temperature=0)
    model.generation_config.num_beams = 1
    assert [each.token_ids for each in done] == [own_tokens(model, ids) for ids in PROMPTS]
    assert {(each.token_ids[-1], each.finish_reason) for each in done} == {(STOP, "length")}


@pytest.mark.parametrize("settings", [slow({"typical_p": 0.4}), slow({"epsilon_cutoff": 0.1}), slow({"top_h": 0.5})])
def test_draws_follow_transformers_distribution(settings):
    model, ids = decoder(), torch.tensor([PROMPTS[1]])
    model.generation_config.update(do_sample=True, temperature=1.5, top_p=0.95, **settings)
    scores = model.generate(ids, max_new_tokens=1, output_scores=True, return_dict_in_generate=True).scores[0][0]
    done = Generator(model).generate([{"input_ids": PROMPTS[1], "seed": seed} for seed in range(500)], 1)
    shares = torch.tensor([each.token_ids[0] for each in done]).bincount(minlength=20) / len(done)
    assert shares[scores.isinf()].sum() == 0
    assert (shares - scores.softmax(0)).abs().max() < 0.08


def test_what_padwise_lacks_is_refused_and_what_leaves_the_tokens_alone_is_not():
    model = decoder()
    vars(model.generation_config).update(num_beams=3, length_penalty=2.0, guidance_scale=1.0, presence_penalty=1.5)
    with pytest.warns(PadwiseWarning, match="sets presence_penalty, which"):  # transformers has no such key either
        generator = Generator(model)
    with pytest.raises(ModelError, match=r"num_beams=3.*Give a temperature"):
        generator.generate(PROMPTS, 2)
    assert not generator.is_busy
    assert generator.generate(PROMPTS, 2, temperature=0)[0].error is None
    for name, value in (("guidance_scale", 2.0), ("no_repeat_ngram_size", -1)):
        setattr((model := decoder()).generation_config, name, value)
        with pytest.raises(ModelError, match="generation config"):
            Generator(model)
