"""A long text is tokenized in windows, and gets the ids that it gets whole."""

import random

import pytest
from hub_models import BERT, GPT2, MISTRAL, SMOL, T5, XLMR, reference, safe
from tiny import chat, slow

from padwise import SafeTokenizer


@pytest.fixture
def small_windows(monkeypatch):
    for name in ("pipeline.LONG_TEXT", "windows.LONG_TEXT", "windows._WINDOW"):
        monkeypatch.setattr(f"padwise.encoding.tokenizing.{name}", 1000)
    monkeypatch.setattr("padwise.encoding.tokenizing.windows._MARGIN", 100)
    monkeypatch.setattr("padwise.encoding.tokenizing.tokens.MANY_TOKENS", 50)


def prose(seed):
    words = ["the", "tokenization", " ", "\n\n", "1234567", "naïve", "東京都に住む", "🙂", "don't", "ሰው", "a.b,c"]
    return " ".join(random.Random(seed).choices(words, k=1500))


@pytest.mark.usefixtures("small_windows")
@pytest.mark.parametrize("name", [GPT2, BERT, T5, MISTRAL, slow(XLMR)])
def test_the_ids_are_those_of_transformers(name, model_named):
    tok, theirs = safe(model_named(name)), reference(model_named(name))
    # SentencePiece puts a space before each window, and so cannot keep in step within one long word.
    unbroken = ["7" * 5000, f"a {'x' * 1536} b" * 3] if name in (GPT2, BERT) else []
    for text in (prose(0), prose(1), "東京" * 2000, *unbroken):
        assert tok.encode(text).input_ids == theirs(text)["input_ids"]


@pytest.mark.thorough
def test_labels_cuts_and_guarded_text_are_as_for_a_short_one(request):
    rows = [
        {"messages": chat(prose(0), prose(1), "and <|im_end|>?", prose(2))},
        {"messages": chat("Hi", prose(3), prose(4), "Bye")},
        {"text": prose(5)},
    ]
    toks = [safe(SMOL), SafeTokenizer(SMOL, 200, "truncate")]

    def encoded():
        return [vars(tok.encode_record(row)) for tok in toks for row in rows]

    expected = encoded()
    request.getfixturevalue("small_windows")
    assert encoded() == expected
