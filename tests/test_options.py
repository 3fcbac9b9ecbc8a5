"""A keyword that a function does not take is refused, though several functions take theirs as `**options`."""

import pyarrow
import pytest
from tiny import save_weights

import padwise

CHAT = [{"role": "user", "content": "the user asks"}, {"role": "assistant", "content": "12 apples"}]


@pytest.mark.parametrize("keyword", ["revison", "base"])
@pytest.mark.parametrize("name", ["Collator", "SafeTokenizer", "Generator", "Scorer", "Embedder", "Classifier"])
def test_a_class_refuses_an_unknown_keyword(name, keyword, folder):
    with pytest.raises(TypeError, match=keyword):
        getattr(padwise, name)(folder, **{keyword: "x"})


def test_a_function_refuses_an_unknown_keyword(folder, tmp_path):
    for call in (
        lambda: padwise.check(folder, txt_field="x"),
        lambda: padwise.fix(folder, txt_field="x"),
        lambda: padwise.add_tokens(folder, None, "<|a|>", output=tmp_path / "out", txt_field="x"),
        lambda: padwise.train_tokenizer(["a"], tmp_path / "out", txt_field="x"),
    ):
        with pytest.raises(TypeError, match="txt_field"):
            call()


@pytest.mark.parametrize("keyword", ["add_generation_promt", "tool", "max_length", "max_lenght", "chat_template"])
def test_a_misspelt_argument_does_not_go_to_the_template(keyword, folder):
    tokenizer = padwise.SafeTokenizer(folder)
    for encode in (tokenizer.encode_chat, tokenizer.encode_turns):
        with pytest.raises(padwise.PadwiseError, match=keyword):
            encode(CHAT, **{keyword: 1})
    switches = {"enable_thinking": False, "custom_tools": None, "tools_in_user_message": False}
    assert tokenizer.encode_chat(CHAT, **switches) == tokenizer.encode_chat(CHAT)


def test_generate_refuses_an_unknown_setting(folder):
    save_weights(folder)
    with pytest.raises(padwise.PadwiseError, match="max_new_token"):
        padwise.Generator(folder, tuned=False).generate(["the"], max_new_token=3)


def test_packing_takes_no_positions_from_a_broken_config(folder):
    (folder / "config.json").write_text("{")
    with pytest.raises(padwise.ModelError, match=r"config\.json cannot be read"):
        padwise.pack_dataset(pyarrow.table({"input_ids": [[5, 6]]}), 4, model=folder)
