"""Every part of padwise agrees on where a model's output ends."""

import pytest
import torch
from tiny import BOS, CHATML, END, EOS, chat, edit, save_weights, trained_runs

from padwise import Generator, PadwiseWarning, SafeTokenizer, TokenSpec, check, check_batch


@pytest.mark.parametrize(
    ("in_config", "template", "configured", "effective"),
    [
        ([EOS, END], CHATML, (EOS, END), (EOS, END)),
        (END, CHATML, (END,), (END,)),
        (EOS, CHATML, (EOS,), (EOS, END)),
        (None, CHATML, (), (EOS, END)),
        (None, None, (), (EOS,)),
        (BOS, None, (BOS,), (BOS, EOS)),
    ],
)
def test_configured_and_effective_ids(in_config, template, configured, effective, folder):
    edit(folder / "generation_config.json", eos_token_id=in_config)
    edit(folder / "tokenizer_config.json", chat_template=template)
    spec, report = TokenSpec.load(folder), check(folder).to_dict()
    assert (spec.stop_ids, spec.effective_stop_ids) == (configured, effective)
    assert (report["stop_ids"], report["effective_stop_ids"]) == (list(configured), list(effective))


@pytest.mark.parametrize("ending", [EOS, END])
def test_with_a_null_eos_token_id_generation_stops_on_eos_and_on_the_turn_end(ending, folder):
    edit(folder / "generation_config.json", eos_token_id=None)
    model = save_weights(folder, tie_word_embeddings=False)
    model.lm_head = torch.nn.Linear(32, 320)
    model.lm_head.bias.data[ending] = 100
    model.generation_config.eos_token_id = None
    with pytest.warns(PadwiseWarning, match="not among its stop ids"):
        (completion,) = Generator(model, tokenizer=folder, tuned=False).generate([chat("Hi")], 5)
    assert (completion.token_ids, completion.finish_reason) == ([ending], "stop")


def test_with_a_null_eos_token_id_a_reply_is_trained_up_to_where_generation_stops(folder):
    edit(folder / "generation_config.json", eos_token_id=None)
    tok = SafeTokenizer(folder, chat_template=CHATML.replace("<|im_end|>", "<|im_end|>\n<s>"))
    assert tok.spec.effective_stop_ids == (EOS, BOS)
    assert trained_runs(tok, tok.encode_chat(chat("a", "b"))) == ["b<|im_end|>\n<s>"]

    tok = SafeTokenizer(folder, chat_template=CHATML.replace("{% endif %}", "{% else %}</s>{% endif %}"))
    assert tok.spec.effective_stop_ids == (EOS, END)
    assert trained_runs(tok, tok.encode_chat(chat("a", "b"))) == ["b<|im_end|>"]


def test_with_a_null_eos_token_id_a_batch_must_still_train_the_turn_end(folder):
    edit(folder / "generation_config.json", eos_token_id=None)
    report = check_batch({"input_ids": [[5, 6, END]], "labels": [[5, 6, -100]]}, folder)
    assert [finding.rule for finding in report.findings] == ["eos-not-trained"]
