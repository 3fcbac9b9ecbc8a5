import pytest
from tiny import END, START, chat, edit, write_rows
from transformers import AutoTokenizer

import padwise
from padwise.checkpoint.reading import read_checkpoint

TEXT = "<|im_start|>the user asks and the assistant answers<|im_end|>"
CALLS = {
    "split": {"split_special_tokens": True},
    "cut": {"truncation": True, "max_length": 3},
    "padded": {"padding": "max_length", "max_length": 90},
}


def state_of(tokenizer):
    return tokenizer.backend_tokenizer.to_str(), tokenizer.backend_tokenizer.encode_special_tokens


@pytest.mark.parametrize("call", CALLS)
def test_a_call_to_the_users_tokenizer_changes_no_result_and_its_state_is_left_alone(folder, tmp_path, call):
    clean, used = AutoTokenizer.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    messages = chat("the user asks", "12 apples")
    ids = clean.apply_chat_template(messages)["input_ids"]
    batch = {"input_ids": [ids], "labels": [[-100 if each == END else each for each in ids]]}
    data = write_rows(tmp_path / "chats.jsonl", [{"messages": messages}])
    used("Hi", **CALLS[call])
    before = state_of(used)

    checkpoint = read_checkpoint(used)
    assert checkpoint.backend.encode(TEXT).ids == checkpoint.require_tokenizer().encode(TEXT) == clean.encode(TEXT)
    assert padwise.SafeTokenizer(used).encode_chat(messages).input_ids == ids
    assert padwise.check(folder, data, tokenizer=used).findings == padwise.check(folder, data, tokenizer=clean).findings
    found = padwise.check_batch(batch, folder, tokenizer=used).findings
    assert found == padwise.check_batch(batch, folder, tokenizer=clean).findings
    assert "eos-not-trained" in [finding.rule for finding in found]
    assert state_of(used) == before


def test_the_backend_matches_special_tokens_whatever_the_config_says(folder):
    edit(folder / "tokenizer_config.json", split_special_tokens=True)
    checkpoint = read_checkpoint(folder)
    assert START not in checkpoint.require_tokenizer().encode(TEXT)
    assert checkpoint.backend.encode(TEXT).ids[0] == START
