"""A GGUF file's tokenizer against llama.cpp's."""

import io
import json
import re
import unicodedata
from functools import cache
from pathlib import Path

import pytest
import sentencepiece
from gguf_files import llama_ids, llama_stop_ids, random_texts, run_llama_tokenize, write_vocabulary
from sentencepiece.sentencepiece_model_pb2 import ModelProto
from tiny import slow
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers

from padwise import ModelError, SafeTokenizer, TokenSpec
from padwise.checkpoint.gguf.spellings import STOP_SPELLINGS, llama_cpp_stop_ids
from padwise.checkpoint.gguf.word_splitting import PRE_TOKENIZERS
from padwise.checkpoint.reading import read_checkpoint

CUT = "<|cut|>"  # a control token, so one call tokenizes many texts apart
TEXTS = random_texts(400)
WHOLE_WORDS = ["zq", "Qz"]  # tokens that no merge makes


@cache
def bpe(is_byte_level=True):
    """Trained with no splitting, so that its merges would cross wherever a pre-tokenizer cuts."""
    tokenizer = Tokenizer(models.BPE())
    if is_byte_level:
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    else:
        tokenizer.normalizer = normalizers.Replace(" ", "▁")
    texts = TEXTS if is_byte_level else [line for text in TEXTS for line in text.replace("中", "").split("\n")]
    tokenizer.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=2000, show_progress=False))
    model = json.loads(tokenizer.to_str())["model"]
    fallback = [] if is_byte_level else [f"<0x{byte:02X}>" for byte in range(256)]
    tokens = [CUT, "<s>", "</s>", *model["vocab"], *sorted({*"zqQ"} - model["vocab"].keys()), *WHOLE_WORDS, *fallback]
    keys = {"tokens": tokens, "token_type": [3] * 3 + [1] * (len(tokens) - 3), "bos_token_id": 1, "eos_token_id": 2}
    return keys | {"merges": [" ".join(pair) for pair in model["merges"]], "unknown_token_id": 0}


@cache
def pieces(model_type):
    stored = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXTS),
        model_writer=stored,
        model_type=model_type,
        vocab_size=450,
        hard_vocab_limit=False,
        character_coverage=0.98,
        byte_fallback=model_type == "bpe",
        control_symbols=[CUT],
        user_defined_symbols=["<think>"],
        num_threads=1,
        minloglevel=2,
    )
    proto = ModelProto.FromString(stored.getvalue())
    keys = {"tokens": [], "scores": [], "token_type": []}
    for piece in proto.pieces:
        for key, value in zip(keys, (piece.piece, piece.score, piece.type), strict=True):
            keys[key].append(value)
    if model_type == "bpe":
        return keys | {"model": "llama"}
    keys |= {"model": "t5", "unknown_token_id": 0, "eos_token_id": 2}
    return keys | {"precompiled_charsmap": proto.normalizer_spec.precompiled_charsmap}


def assert_same_ids(path, texts):
    text = CUT.join(texts)
    theirs, tokenizer = llama_ids(path, text), read_checkpoint(path).tokenizer
    # llama-tokenize frames a text only where there is a BOS to add.
    ours = tokenizer.encode(text, add_special_tokens=tokenizer.encode("")[:1] == [tokenizer.bos_token_id])
    assert tokenizer.convert_ids_to_tokens(ours) == tokenizer.convert_ids_to_tokens(theirs)


@cache
def _is_older(folder):
    """Than the llama.cpp that padwise follows, which added this pre-tokenizer."""
    return (
        run_llama_tokenize(write_vocabulary(folder / "probe.gguf", **bpe(), model="gpt2", pre="zonos3")).returncode != 0
    )


@pytest.fixture
def is_older(tmp_path_factory):
    return _is_older(tmp_path_factory.getbasetemp())


# What llama.cpp has changed since build 9222, which conda-forge has. For an older one, the texts are without it.
MARKS = "[\u0301\u0302\u0323\u093e\u093f\u0940\u094d\ufe0f]"
CHANGED = {"glm4": "|".join(WHOLE_WORDS), "tekken": MARKS, "gpt-4o": MARKS}
NEWER = (
    *("minicpm5", "k2-horizon", "laguna", "ufakzeka", "tekken-num3", "nemotron-3.5-embed", "granite-embed-multi-97m"),
    *("inkling2", "flint", "spark2_5", "zonos3", "mmbert", "whitespace", "soprano"),
)
ONE_NAME_EACH = sorted({each: name for name, each in reversed(PRE_TOKENIZERS.items())}.values())


def unchanged(texts, name, is_older):
    return [re.sub(CHANGED[name], "", text) for text in texts] if is_older and name in CHANGED else texts


@pytest.mark.parametrize("name", [name if name == "llama3" else slow(name) for name in ONE_NAME_EACH])
def test_each_pre_tokenizer_splits_and_frames_as_llama_cpp(name, is_older, tmp_path):
    model = "whitespace" if name == "whitespace" else "gpt2"
    path = write_vocabulary(tmp_path / "a.gguf", **bpe(PRE_TOKENIZERS[name].is_byte_level), model=model, pre=name)
    if is_older and name in NEWER:
        pytest.skip("this llama.cpp is older than the pre-tokenizer")
    assert_same_ids(path, unchanged([*TEXTS, *WHOLE_WORDS], name, is_older))


def test_a_byte_that_the_vocabulary_lacks_parts_its_neighbours(tmp_path):
    keys = {"tokens": ["!", "?", "!?", CUT], "token_type": [1, 1, 1, 3], "merges": ["! ?", "! ?"], "eos_token_id": 3}
    assert_same_ids(
        write_vocabulary(tmp_path / "a.gguf", model="gpt2", pre="gpt-2", bos_token_id=3, **keys), ["!\x04?", "!?"]
    )


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("bpe", {}),
        slow("bpe", {"add_space_prefix": False, "add_eos_token": True}),
        slow("unigram", {"add_bos_token": True, "bos_token_id": 1, "remove_extra_whitespaces": True}),
        slow("unigram", {"add_space_prefix": True}),
        slow("unigram", {}),
    ],
)
def test_sentencepiece_vocabularies(model_type, options, tmp_path):
    texts = random_texts(300, seed=1, also=["<think>", "<unk>", "<s>", "＜/s＞", "▁"])
    assert_same_ids(write_vocabulary(tmp_path / "a.gguf", **pieces(model_type), **options), texts)


def test_the_models_name_makes_its_markers_take_whitespace(tmp_path):
    keys = pieces("bpe")
    for key, value in (("tokens", "<|endoftext|>"), ("scores", 0.0), ("token_type", 1)):
        keys = keys | {key: [*keys[key], value]}
    path = write_vocabulary(tmp_path / "a.gguf", **keys, **{"general.name": "Phi3"})
    assert_same_ids(path, ["a </s> \n a<s> a<|endoftext|> a<think>\ta", " a"])


@pytest.mark.parametrize(
    ("extra", "key_ids"),
    [
        (["<|im_end|>", "<end_of_turn>", "<|end|>", "<reponame>", "<PRE>", "<|start|>", "<|stop|>"], {}),
        (["<|return|>", "<|call|>", "<|end|>", "<|tool_response>", "[PAD]", "<|file_sep|>"], {"eot": 5, "fim_pad": 6}),
        slow(
            [text for text in STOP_SPELLINGS if text not in ("</s>", "<|eot|>", "<|ifm|im_end|>", "[e~[")], {"eom": 5}
        ),
    ],
)
def test_spellings_stop_and_are_retyped_as_in_llama_cpp(extra, key_ids, tmp_path):
    tokens, types = [*bpe()["tokens"], *extra], [*bpe()["token_type"], *[1] * len(extra)]
    keys = bpe() | {"tokens": tokens, "token_type": types} | {f"{role}_token_id": i for role, i in key_ids.items()}
    path = write_vocabulary(tmp_path / "a.gguf", **keys, model="gpt2", pre="gpt-2")
    predicted = llama_cpp_stop_ids({text: index for index, text in enumerate(tokens)}, {"eos": 2, **key_ids})
    assert set(predicted) == llama_stop_ids(path)
    assert TokenSpec.load(path).stop_ids == predicted
    assert_same_ids(path, [f"a{text} b" for text in (*extra, "</s>")])


@pytest.mark.parametrize(
    ("keys", "reason"),
    [({"model": "gpt2", "pre": "mine"}, "pre-tokenizer 'mine'"), ({"model": "rwkv"}, "model 'rwkv'")],
)
def test_what_is_not_known_is_not_guessed(keys, reason, tmp_path):
    with pytest.raises(ModelError, match=f"does not know the .*{reason}"):
        SafeTokenizer(write_vocabulary(tmp_path / "a.gguf", **bpe(), **keys))


@cache
def published(path):
    return read_checkpoint(path).tokenizer


FILES = ["bert-bge", slow("llama-spm"), slow("gpt-2"), slow("phi-3"), slow("falcon")]


@pytest.mark.parametrize("file", FILES)
def test_published_files_give_the_ids_of_llama_cpps_own_tests(file, shared):
    path = shared / f"models/gguf/ggml-vocab-{file}.gguf"
    texts = Path(f"{path}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    expected = [list(map(int, line.split())) for line in Path(f"{path}.out").read_text().splitlines()]
    assert published(path)(texts, add_special_tokens=False)["input_ids"] == expected


@pytest.mark.slow
@pytest.mark.parametrize("file", FILES)
def test_published_files_give_llama_cpps_ids_in_every_script(file, is_older, shared):
    path = shared / f"models/gguf/ggml-vocab-{file}.gguf"
    rows = (shared / "data/udhr/udhr.jsonl").read_text("utf-8").splitlines()[::12]
    novels = [each.read_text("utf-8")[5000:8000] for each in sorted((shared / "data/novels").glob("*.txt"))]
    text = "\n".join([*(json.loads(row)["text"] for row in rows), *novels, *TEXTS])
    if is_older and file == "bert-bge":
        text = "".join(character for character in text if not unicodedata.category(character).startswith("M"))
    assert published(path).encode(text) == llama_ids(path, text)
