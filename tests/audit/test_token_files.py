"""Token files as pretraining tools write them, healthy and with each fault."""

import json
import re
import shutil
import struct
from functools import cache
from itertools import chain
from pathlib import Path

import numpy as np
import pytest
from hub_models import BERT, GPT2, MISTRAL, QWEN, ROBERTA, SMOL, SMOL_BASE, T5, reference
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import BOS, EOS, PAD, byte_level, chat, edit, edit_tokenizer, slow, write_chat_model
from tokenizers import processors
from transformers import AutoTokenizer

from padwise import DataError, check
from padwise.audit.measure.corpus.passes import LONG_RUN, long_runs, unusual_places
from padwise.audit.rules.registry import RULES
from padwise.audit.rules.rule import Stage
from padwise.records.token_files import parts

OWN_RULES = {rule.name for rule in RULES if rule.stage is Stage.TOKEN_FILES}
DOCS = Path(__file__).parents[2] / "docs"
TEXTS = [
    each for name in ("data", "unpad", "inference") for each in (DOCS / f"{name}.md").read_text("utf-8").split("\n\n")
][:90]


@cache
def plain():
    return [each.ids for each in byte_level([]).encode_batch(TEXTS)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its tokenizer puts a BOS before each text."""
    folder = write_chat_model(tmp_path_factory.mktemp("token_files") / "model")
    frame = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    edit_tokenizer(folder, lambda tokenizer: setattr(tokenizer, "post_processor", frame))
    edit(folder / "generation_config.json", eos_token_id=EOS)
    return folder


def flat(path, documents, dtype=np.uint16):
    np.array(list(chain(*documents)), np.int64).astype(dtype).tofile(path := path.with_suffix(".bin"))
    return path


def npy(path, documents, dtype=np.int64):
    np.save(path := path.with_suffix(".npy"), np.array(list(chain(*documents))).astype(dtype))
    return path


def llm_c(path, documents):
    header = np.array([20240520, 1, sum(map(len, documents)), *[0] * 253], np.int32)
    (path := flat(path, documents)).write_bytes(header.tobytes() + path.read_bytes())
    return path


def megatron(path, documents, lengths=None, pointers=None):
    lengths = np.array(lengths or list(map(len, documents)), np.int32)
    starts = 4 * (lengths.cumsum() - lengths) if pointers is None else np.array(pointers)
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 4, len(lengths), len(lengths) + 1)
    path.with_suffix(".idx").write_bytes(
        header + lengths.tobytes() + starts.tobytes() + np.arange(len(lengths) + 1).tobytes()
    )
    return flat(path, documents, np.int32)


def datatrove(path, documents, lengths=None):
    path = flat(path, documents).rename(path.with_suffix(".ds"))
    np.cumsum(lengths or list(map(len, documents))).astype(np.uint64).tofile(f"{path}.index")
    return path


def framed(before=(BOS,), after=(EOS,), only=None):
    return [[*before, *ids, *after] if only in (None, n) else [BOS, *ids, EOS] for n, ids in enumerate(plain())]


def with_inside(ids):
    documents = framed()
    documents[7][3:3] = ids
    return documents


def findings(model, data, **options):
    return [each for each in check(model, data, **options).findings if each.rule in OWN_RULES]


def named(model, data, **options):
    return {(each.rule, each.severity) for each in findings(model, data, **options)}


WRITERS = [flat, npy, llm_c, megatron, datatrove]


@pytest.mark.parametrize("write", WRITERS)
def test_a_healthy_file_passes_and_its_documents_are_counted(write, model, tmp_path):
    report = check(model, write(tmp_path / "train", documents := framed()))
    assert (report.findings, report.complete) == (check(model).findings, True)
    assert (report.data.rows, report.data.tokens) == (len(documents), sum(map(len, documents)))
    assert sorted(chain(*([length] * n for length, n in report.data.lengths.items()))) == sorted(map(len, documents))


FAULTS = {
    "no EOS": (lambda: framed(after=()), {("separator-missing", "warning")}),
    "one EOS is missing": (lambda: framed(after=(), only=5), {("separator-missing", "warning")}),
    "two EOS": (lambda: framed(after=(EOS, EOS), only=5), {("double-eos", "warning")}),
    "no BOS": (lambda: framed(before=()), {("bos-lost", "warning")}),
    "one BOS is missing": (lambda: framed(before=(), only=5), {("bos-lost", "warning")}),
    "two BOS": (lambda: framed(before=(BOS, BOS)), {("double-bos", "error")}),
    "an id past the tokens": (lambda: with_inside([310]), {("id-out-of-range", "error")}),
    "an ignored label": (lambda: with_inside([-100]), {("id-out-of-range", "error")}),
    "a run of text": (lambda: with_inside([70] * LONG_RUN), {("token-run", "warning")}),
    "a run of EOS": (lambda: [*framed()[:9], [BOS, 70, *[EOS] * 999], *framed()], {("token-run", "warning")}),
    "a short run": (lambda: with_inside([70] * (LONG_RUN - 2)), set()),
}


@pytest.mark.parametrize("write", [flat, megatron, *map(slow, [npy, datatrove])])
@pytest.mark.parametrize("fault", FAULTS)
def test_each_fault_is_named(fault, write, model, tmp_path):
    make, expected = FAULTS[fault]
    assert named(model, write(tmp_path / "train", make())) == expected


@pytest.mark.parametrize("write", [flat, megatron])
@pytest.mark.parametrize(
    ("after", "rule"),
    [((), "separator-missing"), ((PAD,), "separator-wrong"), (byte_level([]).encode("</s>").ids, "separator-wrong")],
)
def test_separators_where_no_bos_stands_in(after, rule, write, folder, tmp_path):
    assert named(folder, write(tmp_path / "train", framed((), after))) == {(rule, "error")}


@pytest.mark.parametrize("write", [flat, datatrove])
def test_the_separator_may_stand_before_each_document(write, folder, tmp_path):
    assert named(folder, write(tmp_path / "train", framed((EOS,), ()))) == set()


def test_a_plain_token_as_the_separator_and_a_source_without_any(folder, tmp_path):
    unused = min(set(range(100, 256)).difference(*plain()))
    assert named(folder, megatron(tmp_path / "a", framed((), [unused]))) == {("separator-wrong", "error")}
    common = byte_level([]).token_to_id("e")
    assert named(folder, megatron(tmp_path / "c", framed((), [common]))) == {("separator-wrong", "error")}
    documents = [*framed(()), *plain() * 2, [EOS]]
    assert named(folder, flat(tmp_path / "b", documents)) == {("separator-missing", "warning")}


@pytest.mark.parametrize("write", [npy, megatron])
@pytest.mark.parametrize("name", [SMOL, slow(QWEN), slow(MISTRAL)])
def test_chats_whose_turns_end_with_the_eos_pass(name, write, model_named, tmp_path):
    chats = [chat("Hi", text, "Go on", "No.") for text in TEXTS[:30]]
    documents = reference(model_named(name)).apply_chat_template(chats)["input_ids"]
    assert named(model_named(name), write(tmp_path / "chats", documents), weights=False) == set()


def test_faults_that_only_show_beside_other_signs(model, folder, tmp_path):
    assert named(folder, flat(tmp_path / "one", [*plain(), [EOS]])) == {("separator-missing", "warning")}
    spelled = framed(before=(BOS, *byte_level([]).encode("<s>").ids))
    assert named(model, flat(tmp_path / "spelled", spelled)) == {("double-bos", "error")}
    ids = list(chain(*framed()))
    shards = [flat(tmp_path / str(n), [ids[:size]]) for n, size in enumerate((5001, 5001, 4096))]
    assert [each.locations[0].file for each in findings(model, shards)] == [str(shards[2])]


@pytest.mark.parametrize("write", [megatron, datatrove])
def test_documents_that_were_cut_at_one_length_are_no_shuffled_chunks(write, folder, tmp_path):
    ids = list(chain(*plain()))
    documents = [*(ids[start : start + 256] for start in range(0, 2560, 256)), [*ids[:9], EOS]]
    assert named(folder, write(tmp_path / "train", documents)) == {("separator-missing", "error")}


def test_shuffled_chunks_may_meet_at_two_separators(folder, tmp_path):
    ids = list(chain(*plain()))
    chunks = [[ids[:256]], [[*ids[:99], EOS], [*ids[:155], EOS]], [[EOS], ids[:255]], [ids[256:512]]]
    assert named(folder, datatrove(tmp_path / "train", list(chain(*chunks)))) == set()


@pytest.mark.parametrize("write", [flat, megatron])
def test_chats_that_start_as_their_later_turns_do_once_the_bos_is_lost(write, model, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(folder := shutil.copytree(model, tmp_path / "model"))
    turns = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}{{ eos_token }}{% endfor %}"
    tokenizer.chat_template = "{{ bos_token }}" + turns
    tokenizer.save_pretrained(folder)
    chats = tokenizer.apply_chat_template([chat("Hi", text, "Go on", "No.") for text in TEXTS[:30]])["input_ids"]
    assert named(folder, write(tmp_path / "whole", chats)) == set()
    (finding,) = findings(folder, write(tmp_path / "lost", [each[1:] for each in chats]))
    assert (finding.rule, finding.rows >= len(chats)) == ("bos-lost", True)


def test_long_documents(model, tmp_path):
    book, spelled = list(chain(*plain())) * 3, byte_level([]).encode("<s>").ids
    books, posts = flat(tmp_path / "books", [[BOS, *book, EOS]] * 3), flat(tmp_path / "posts", framed())
    assert named(model, [posts, books]) == set()
    assert named(model, flat(tmp_path / "spelled", [[BOS, *spelled, *book, EOS]] * 3)) == {("double-bos", "error")}


def test_other_files_do_not_hide_one_that_is_cut_short(folder, tmp_path):
    ids = list(chain(*framed(())))
    first, *cut = (flat(tmp_path / str(n), [each]) for n, each in enumerate(([EOS, *ids], ids[:4096], ids[1:4097])))
    (finding,) = findings(folder, [first, *cut])
    assert (finding.rule, [each.file for each in finding.locations]) == ("file-cut-short", list(map(str, cut)))


def test_a_shard_of_which_only_the_metadata_is_left(model, tmp_path):
    for name in ("000_a", "001_a"):
        datatrove(tmp_path / name, framed())
    for name in ("000_a", "001_a", "a"):
        (tmp_path / f"{name}.ds.metadata").write_text(f"model|2\n{sum(map(len, framed())) * (1 + (name == 'a'))}\n")
    assert check(model, tmp_path).data.rows == 2 * len(TEXTS)
    for name in ("001_a.ds", "001_a.ds.index"):
        (tmp_path / name).unlink()
    with pytest.raises(DataError, match=r"001_a\.ds: is missing"):
        check(model, tmp_path)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("chunk", [None, 257])
def test_what_datatrove_shuffles_and_merges(chunk, tmp_path):
    pipeline = pytest.importorskip("datatrove.pipeline.tokens")
    from datatrove.data import Document

    (tokenizer := reference(GPT2)).backend_tokenizer.save(saved := str(tmp_path / "tokenizer.json"))
    step = pipeline.DocumentTokenizer(
        str(tmp_path / "a"),
        tokenizer_name_or_path=saved,
        eos_token=tokenizer.eos_token,
        shuffle_chunk_size=chunk,
        seed=0,
    )
    step.run(Document(text, str(number)) for number, text in enumerate(TEXTS))
    pipeline.DocumentTokenizerMerger(str(tmp_path / "a"), str(tmp_path / "b"), "m", shuffle=not chunk, seed=0).run()
    assert named(GPT2, tmp_path / "a") == named(GPT2, tmp_path / "b") == set()


def test_a_finding_gives_the_document_its_offset_and_its_text(model, tmp_path, padwise):
    documents = with_inside([310])
    (finding,) = findings(model, path := flat(tmp_path / "train", documents))
    (place,) = finding.locations
    assert (place.file, place.row) == (str(path), 8)
    assert place.excerpt.startswith(f"at token {sum(map(len, documents[:7])) + 3:,}: ")
    assert f"</s><s>{byte_level([]).decode(plain()[7][:2])}⟨310⟩" in place.excerpt
    status, drawing, _ = padwise("show", model, "--data", flat(tmp_path / "sound", framed()), "--row", 8)
    assert (status, f"{len(plain()[7]) + 2:,} tokens" in drawing) == (0, True)
    for kind in ("text", "markdown", "html"):
        assert "90 documents" in padwise("check", model, path, "--format", kind)[1]
    assert "is a token file" in padwise("pack", model, path, "-o", "packed.parquet", "--max-length", 64)[2]


def test_an_index_that_disagrees(model, tmp_path):
    documents = framed()
    lengths, starts = list(map(len, documents)), np.cumsum([0, *map(len, documents[:-1])])
    moved = [lengths[0] + 2, lengths[1] - 2, *lengths[2:]]
    for path in (
        megatron(tmp_path / "a", documents, [each - 1 for each in lengths]),
        megatron(tmp_path / "b", documents, [each - 1 for each in lengths], 4 * starts),
        megatron(tmp_path / "c", documents, pointers=2 * starts),
        megatron(tmp_path / "d", documents, lengths[:-3]),
        datatrove(tmp_path / "e", documents, moved),
        datatrove(tmp_path / "f", documents, [9, -5, *lengths]),
    ):
        assert named(model, path) == {("index-disagrees", "error")}, path
    assert named(model, megatron(tmp_path / "g", with_inside([EOS]))) == {("index-disagrees", "warning")}


@pytest.mark.parametrize("write", WRITERS)
@pytest.mark.parametrize("lost_bytes", [1, 40])
def test_a_file_that_is_cut_short(write, lost_bytes, model, tmp_path):
    (path := write(tmp_path / "train", framed())).write_bytes(path.read_bytes()[:-lost_bytes])
    assert named(model, path) == {("file-cut-short", "warning" if (write, lost_bytes) == (flat, 40) else "error")}


@pytest.mark.parametrize("size", [4000, 4096])
def test_a_file_that_ends_at_a_round_size(size, model, tmp_path):
    cut, whole = flat(tmp_path / "cut", [[*chain(*framed())][:size]]), flat(tmp_path / "whole", framed())
    assert named(model, cut) == {("file-cut-short", "note")}
    assert named(model, [cut, whole]) == {("file-cut-short", "warning")}


@pytest.mark.parametrize("dtype", [np.uint16, np.int32, np.uint32, np.int64])
def test_the_width_of_an_id_is_worked_out(dtype, model, tmp_path):
    assert check(model, flat(tmp_path / "train", framed(), dtype)).data.tokens == sum(map(len, framed()))


def test_files_that_cannot_be_read_as_tokens(model, tmp_path):
    with pytest.raises(DataError, match="Give --data-format"):
        check(model, zeros := flat(tmp_path / "zeros", [[0] * 4096]))
    assert ("token-run", "warning") in named(model, zeros, data_format="uint16")
    with pytest.raises(DataError, match="holds float32"):
        check(model, npy(tmp_path / "vectors", framed(), np.float32))
    (tmp_path / "rows.bin").write_text(json.dumps({"text": "Hi"}))
    assert check(model, tmp_path / "rows.bin").data.rows == 1
    with pytest.raises(DataError, match="Check each kind by itself"):
        check(model, [tmp_path / "rows.bin", flat(tmp_path / "train", framed())])


def test_a_folder_a_glob_a_prefix_and_an_index_name_each_file_once(model, tmp_path):
    for name in ("a", "b"):
        megatron(tmp_path / name, framed(before=(BOS,) * (1 + (name == "b"))))
    (tmp_path / "stats.json").write_text("{}")
    for data, files in ((tmp_path, 2), (f"{tmp_path}/[ab].*", 2), (tmp_path / "a", 1), (tmp_path / "a.idx", 1)):
        assert check(model, data).data.rows == files * len(TEXTS)
    assert named(model, tmp_path, ignore=["double-bos:b.bin"]) == set()
    assert named(model, tmp_path, ignore=["double-bos:a.bin"]) == {("double-bos", "error")}


@pytest.mark.thorough
@pytest.mark.parametrize("write", [flat, megatron])
@pytest.mark.parametrize("fault", FAULTS)
def test_the_findings_do_not_depend_on_where_parts_are_cut(fault, write, model, tmp_path, monkeypatch):
    def seen():
        report = check(model, path)
        return report.data.lengths, [each for each in report.findings if each.rule in OWN_RULES]

    path = write(tmp_path / "train", documents := FAULTS[fault][0]())
    expected, first_end = seen(), sum(map(len, documents[:6]))
    for tokens in (first_end - 1, first_end, first_end + 1, sum(map(len, documents[:7])) + 60):
        monkeypatch.setattr(parts, "PART_BYTES", tokens * (2 if write is flat else 4))
        assert seen() == expected


def real_documents(name, model_named, texts=TEXTS):
    tokenizer = reference(model_named(name))
    ending = [] if tokenizer("a")["input_ids"][-1] in tokenizer.all_special_ids else [tokenizer.eos_token_id]
    return [ids + ending for ids in tokenizer(texts)["input_ids"]]


REAL = [GPT2, SMOL_BASE, MISTRAL, QWEN, BERT, ROBERTA, T5]


@pytest.mark.slow
@pytest.mark.parametrize("name", REAL)
def test_a_tokenizer_passes_its_own_ids_in_any_language_and_no_others(name, model_named, shared, tmp_path):
    languages = [json.loads(line)["text"] for line in (shared / "data/udhr/udhr.jsonl").read_text("utf-8").splitlines()]
    for texts in (TEXTS, languages):
        path = megatron(tmp_path / "own", real_documents(name, model_named, texts))
        assert named(model_named(name), path, weights=False) == set()
    by_line = [
        [*chain(*reference(model_named(name))(re.split("(\n)", text), add_special_tokens=False)["input_ids"])]
        for text in TEXTS
    ]
    assert "other-tokenizer" not in dict(named(model_named(name), megatron(tmp_path / "lines", by_line), weights=False))
    for other in {GPT2, SMOL_BASE, MISTRAL} - {name} if name != T5 else ():  # whose whole words survive any order
        path = flat(tmp_path / "other", real_documents(other, model_named), np.uint32)
        assert ("other-tokenizer", "error") in named(model_named(name), path, weights=False), other


@pytest.mark.slow
@pytest.mark.parametrize("stored", [np.uint16, np.int32])
def test_ids_that_wrapped(stored, model_named, tmp_path):
    documents = [np.array(each) % 2**16 for each in real_documents(QWEN, model_named)]
    assert named(model_named(QWEN), flat(tmp_path / "train", documents, stored)) == {("ids-wrapped", "error")}
    assert named(GPT2, npy(tmp_path / "signed", real_documents(GPT2, model_named), np.int16)) == {
        ("ids-wrapped", "error")
    }


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("has_eos", [True, False])
def test_files_that_megatron_and_datatrove_wrote(has_eos, tmp_path):
    indexed, pipeline = (
        pytest.importorskip(each) for each in ("megatron.core.datasets.indexed_dataset", "datatrove.pipeline.tokens")
    )
    from datatrove.data import Document

    tokenizer = reference(GPT2)
    tokenizer.backend_tokenizer.save(saved := str(tmp_path / "tokenizer.json"))
    (tmp_path / "megatron").mkdir()
    builder = indexed.IndexedDatasetBuilder(
        str(tmp_path / "megatron/a.bin"), indexed.DType.optimal_dtype(len(tokenizer))
    )
    for ids in tokenizer(TEXTS)["input_ids"]:
        whole = ids + [tokenizer.eos_token_id] * has_eos
        builder.add_document(whole, [1, len(whole) - 1])  # as two sentences
    builder.finalize(str(tmp_path / "megatron/a.idx"))
    for kind in (pipeline.DocumentTokenizer, pipeline.MegatronDocumentTokenizer):
        step = kind(
            str(tmp_path / kind.__name__), tokenizer_name_or_path=saved, eos_token=tokenizer.eos_token * has_eos or None
        )
        step.run(Document(text, str(number)) for number, text in enumerate(TEXTS))
    for folder in ("megatron", "DocumentTokenizer", "MegatronDocumentTokenizer"):
        assert check(GPT2, tmp_path / folder).data.rows == len(TEXTS)
        assert named(GPT2, tmp_path / folder) == (set() if has_eos else {("separator-missing", "error")})


@settings(max_examples=200)
@given(
    st.lists(st.tuples(st.integers(-2, 9), st.sampled_from([1, 2, 31, 96, 127, 128, 129, 300])), max_size=12),
    st.sets(st.integers(0, 7)),
    st.sampled_from([np.int16, np.uint8, np.int64]),
)
def test_the_quick_passes_find_what_a_loop_finds(runs, special, dtype):
    ids = np.array([token for token, times in runs for _ in range(times)], np.int64).astype(dtype)
    expected = [place for place, token in enumerate(ids.tolist()) if token in special or not 0 <= token < 8]
    assert unusual_places(ids, sorted(special), 8).tolist() == expected
    edges = [place for place in range(len(ids) + 1) if place in (0, len(ids)) or ids[place] != ids[place - 1]]
    assert long_runs(ids).tolist() == [[a, b] for a, b in zip(edges, edges[1:], strict=False) if b - a >= LONG_RUN]  # noqa: RUF007
