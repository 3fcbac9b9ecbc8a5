import json
from itertools import product

import pytest
from sentencepiece import SentencePieceProcessor
from tiny import chat, slow
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from padwise import PadwiseError, PadwiseWarning, SafeTokenizer, TokenSpec, check, train_tokenizer

ALGORITHMS, PRESETS = (
    ("bpe", "wordpiece", "unigram", "sentencepiece"),
    ("bert", "roberta", "gpt2", "t5", "llama", "chatml"),
)
# Each algorithm and each preset at least once.
QUICK = {
    ("bpe", "chatml"),
    ("wordpiece", "bert"),
    ("wordpiece", "t5"),
    ("unigram", "t5"),
    ("sentencepiece", "llama"),
}
ROWS = [{"text": f"the user asks {n} things, and the assistant answers {n * 37} of them"} for n in range(200)]
AWKWARD = ["  two spaces\n\n\ta tab ", "Ünï ＜/s＞ ﬁ 🙂", "<0x41> byte <0x0A> here"]


@pytest.fixture(scope="module")
def novels(shared):
    """Every tenth line, which trains in a tenth of the time."""
    lines = [line for path in sorted(shared.glob("data/novels/*.txt")) for line in path.read_text("utf-8").splitlines()]
    return [{"text": line} for line in lines[::10] if line.strip()]


@pytest.mark.filterwarnings("ignore:The corpus is too small")
@pytest.mark.parametrize(
    ("algorithm", "preset"), [pair if pair in QUICK else slow(*pair) for pair in product(ALGORITHMS, PRESETS)]
)
def test_each_pairing(algorithm, preset, novels, shared, tmp_path):
    options, out = {"algorithm": algorithm, "preset": preset, "vocab_size": 4000}, tmp_path / "out"
    if algorithm == "wordpiece" and preset not in ("bert", "roberta"):
        with pytest.raises(PadwiseError, match="forgets spaces"):
            train_tokenizer(novels, out, **options)
        return
    trained = train_tokenizer(novels, out, **options)
    texts = [
        json.loads(line)["text"] for line in (shared / "data/udhr/udhr.jsonl").read_text("utf-8").splitlines()
    ] + AWKWARD
    tokenizer, own = AutoTokenizer.from_pretrained(out), Tokenizer.from_file(str(out / "tokenizer.json"))
    ids = tokenizer(texts)["input_ids"]
    assert ids == [each.ids for each in own.encode_batch(texts)]
    assert {finding.severity for finding in check(out).findings} <= {"note"}
    assert tokenizer.pad_token_id == (preset == "roberta") != tokenizer.eos_token_id
    assert len(tokenizer) == trained.vocab_size <= 4000
    if algorithm != "wordpiece":
        assert tokenizer.batch_decode(ids, skip_special_tokens=True) == texts
        assert not any(tokenizer.unk_token_id in each for each in ids)
        assert (trained.held_out.lost_chars, trained.held_out.bytes_per_token > 2) == (0, True)
    if algorithm == "sentencepiece":
        pieces = SentencePieceProcessor(str(out / "tokenizer.model"))
        assert pieces.encode(texts) == tokenizer(texts, add_special_tokens=False)["input_ids"]


@pytest.mark.parametrize(
    ("preset", "end", "marker"), [("llama", "</s>", "[/INST]"), ("chatml", "<|im_end|>", "<|im_start|>")]
)
def test_chat_presets_train_and_stop_on_their_turn_end(preset, end, marker, tmp_path):
    train_tokenizer(ROWS, tmp_path / "out", preset=preset, vocab_size=300)
    tok = SafeTokenizer(tmp_path / "out")
    example = tok.encode_chat(chat("Hi", "Hello"))
    assert (tok.decode(example.labels), example.labels[-1 - (preset == "chatml")] in tok.spec.stop_ids) == (
        f"Hello{end}",
        True,
    )
    assert {each.token: each.special for each in tok.spec.markers}[marker]


@pytest.mark.filterwarnings("ignore:The corpus is too small")
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_adjustments(algorithm, tmp_path):
    options = {"special_tokens": ["<doc>"], "reserve": 2, "token_ids": {"pad": 3, "<doc>": 100}, "vocab_size": 450}
    train_tokenizer(ROWS, tmp_path / "out", algorithm=algorithm, preset="bert", **options)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "out")
    pair = tokenizer("<doc>", "<|reserved_1|>")
    assert (tokenizer.pad_token_id, pair["input_ids"][1], pair["token_type_ids"]) == (3, 100, [0, 0, 0, 1, 1])
    assert tokenizer.decode(pair["input_ids"]).replace(" ", "") == "[CLS]<doc>[SEP]<|reserved_1|>[SEP]"


def test_held_out_rows_show_what_is_lost(tmp_path):
    rows = [{"text": "Привет"} if number == 20 else row for number, row in enumerate(ROWS, 1)]
    with pytest.warns(PadwiseWarning, match="too small"):
        held = train_tokenizer(rows, tmp_path / "out", algorithm="sentencepiece", byte_fallback=False).held_out
    assert (held.rows, held.unk_tokens, [(s.script, s.lost_chars) for s in held.lost_by_script]) == (
        10,
        1,
        [("Cyrillic", 6)],
    )


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize(
    ("rows", "options", "cause"),
    [
        (ROWS, {"vocab_size": 60}, "no room"),
        ([{"text": " "}], {}, "no text"),
        ([*ROWS, {"text": 5.5j}], {}, "row 201"),
        (ROWS, {"special_tokens": ["[PAD]"]}, "already"),
        (ROWS, {"special_tokens": [""]}, "empty"),
        (ROWS, {"token_ids": {"pad": 7, "mask": 7}}, "both given"),
        (ROWS, {"token_ids": {"pad": 30_000}}, "outside"),
    ],
)
def test_bad_input_writes_nothing(algorithm, rows, options, cause, tmp_path):
    with pytest.raises(PadwiseError, match=cause):
        train_tokenizer(rows, tmp_path / "out", algorithm=algorithm, preset="bert", **options)
    assert not list(tmp_path.iterdir())


def test_the_command(padwise, tmp_path):
    text = "".join(row["text"] + "\n" for row in ROWS).encode()
    status, out, _ = padwise(
        "train-tokenizer", "-", "-o", "out", "--vocab-size", 300, "--token-id", "eos=9", stdin=text
    )
    assert (status, "bytes a token" in out, TokenSpec.load(tmp_path / "out").stop_ids[0]) == (0, True, 9)
