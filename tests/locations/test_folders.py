"""Folders, splits and subsets, beside what `datasets` reads from them."""

from pathlib import Path

import datasets
import pytest
from huggingface_hub import constants, snapshot_download
from tiny import notes_on, read_rows, write_rows

from padwise import DataError, PadwiseWarning

CARD = """---
configs:
- config_name: easy
  default: true
  data_files:
  - split: train
    path: [easy/a*, more.jsonl]
  - split: held
    path: easy/b*
- config_name: hard
  data_dir: hard
---
About the rows.
"""


def write_folder(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if name == "README.md":
            (folder / name).write_text(CARD)
        else:
            write_rows(folder / name, [{"text": name}])
    return folder


def texts(data, **options):
    return [row.record.text for row in read_rows(data, **options)]


@pytest.mark.parametrize(
    ("names", "subset"),
    [
        (["a.jsonl", "b/c.jsonl", ".hidden.jsonl"], None),
        (["my_train_0.jsonl", "dev.jsonl", "test-1.jsonl", "contest.jsonl"], None),
        (["en/training/a.jsonl", "en/eval/train.jsonl"], None),
        (["data/train-00000-of-00001.jsonl", "data/train_sft-00000-of-00001-ab12.jsonl"], None),
        (["README.md", "easy/a1.jsonl", "easy/b1.jsonl", "more.jsonl", "hard/train.jsonl"], None),
        (["README.md", "easy/a1.jsonl", "easy/b1.jsonl", "more.jsonl", "hard/train.jsonl", "hard/test.jsonl"], "hard"),
    ],
)
def test_each_split_has_the_rows_that_datasets_gives_it(names, subset, tmp_path):
    folder = write_folder(tmp_path / "rows", names)
    expected = datasets.load_dataset(str(folder), subset, streaming=True, cache_dir=str(tmp_path / "cache"))
    expected = {split: [row["text"] for row in rows] for split, rows in expected.items()}
    assert {split: texts(folder, split=split, subset=subset) for split in expected} == expected
    assert texts(folder, subset=subset) == expected["train"]


def test_a_saved_data_set_is_read_without_its_caches_and_its_other_splits(tmp_path):
    splits = {name: datasets.Dataset.from_dict({"text": [name] * 3}) for name in ("train", "unseen")}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "saved", num_shards={"train": 2})
    datasets.load_from_disk(tmp_path / "saved").map(lambda row: {"text": "mapped"})
    assert texts(tmp_path / "saved") == texts(tmp_path / "saved/train") == ["train"] * 3
    assert texts(tmp_path / "saved", split="unseen") == ["unseen"] * 3
    assert "read 2 files of the split 'train'. Skipped 'unseen'; --split chooses" in notes_on(tmp_path / "saved")
    assert "cache-" in notes_on(tmp_path / "saved/train")


def test_each_file_is_read_or_named(tmp_path):
    write_folder(tmp_path, ["a.ndjson", "a.ndjson.bak", "b.JSONL.2", "config.jsonl", "notes.txt", "shard_3"])
    assert texts(tmp_path) == ["a.ndjson", "b.JSONL.2", "config.jsonl"]
    assert "Skipped a.ndjson.bak, notes.txt and shard_3" in notes_on(tmp_path)
    assert "shard_3" in texts(tmp_path, data_format="json")


def test_a_glob_is_read_whole_unless_a_split_is_named(tmp_path):
    write_folder(tmp_path, ["README.md", "test.jsonl", "train.jsonl"])
    assert texts(tmp_path / "*") == ["test.jsonl", "train.jsonl"]
    assert texts(tmp_path / "*", split="test") == ["test.jsonl"]


@pytest.mark.parametrize(
    ("names", "options", "message"),
    [
        (["dev.jsonl", "test.jsonl"], {}, "no split 'train'. Give --split one of its own: validation, test"),
        (["dev.jsonl", "test/a.jsonl", "test.jsonl"], {}, "no split 'train'"),
        (["a.jsonl"], {"split": "test"}, "no split 'test'"),
        (["README.md", "more.jsonl"], {"subset": "medium"}, "no subset 'medium'.*easy and hard"),
        (["a.jsonl"], {"subset": "b"}, "no subset 'b'"),
        (["a.dat"], {}, "--data-format"),
    ],
)
def test_what_cannot_be_chosen_is_not_guessed(names, options, message, tmp_path):
    with pytest.raises(DataError, match=message):
        texts(write_folder(tmp_path, names), **options)


def test_a_hub_data_set_is_streamed_by_its_id(hub, tmp_path):
    folder = write_folder(tmp_path / "rows", ["README.md", "easy/a 1.jsonl", "easy/b1.jsonl", "more.jsonl"])
    datasets.Dataset.from_dict({"text": ["in Parquet"]}).to_parquet(folder / "hard/train.parquet")
    hub.publish("owner/rows", folder)
    assert texts("owner/rows") == ["easy/a 1.jsonl", "more.jsonl"]
    assert texts("owner/rows", subset="hard") == ["in Parquet"]
    assert "easy/b1.jsonl" not in hub.downloaded
    assert not (tmp_path / "cache").exists()
    with pytest.raises(DataError, match="no such file or folder, and the hub gave no such data set"):
        texts("owner/other")


def test_a_whole_cached_data_set_is_read_whatever_its_files_are_named(hub, tmp_path, monkeypatch):
    folder = write_folder(tmp_path / "rows", [name := "eval_best_1_of_16.jsonl"])
    (folder / "README.md").write_text(f"---\nconfigs:\n- config_name: default\n  data_files: {name}\n---\n")
    hub.publish("owner/rows", folder)
    snapshot_download("owner/rows", repo_type="dataset")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.commits.clear()
    with pytest.warns(PadwiseWarning, match="only the files in the cache"):
        assert texts("owner/rows") == [name]


def test_a_cached_data_set_is_read_offline_unless_it_lacks_shards(hub, tmp_path, monkeypatch):
    shards = [f"data/{split}-0000{n}-of-00002.jsonl" for split in ("test", "train") for n in (0, 1)]
    hub.publish("owner/rows", write_folder(tmp_path / "rows", shards))
    cached = Path(snapshot_download("owner/rows", repo_type="dataset"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.commits.clear()
    with pytest.warns(PadwiseWarning, match="only the files in the cache"):
        assert texts("owner/rows") == shards[2:]
    (cached / shards[3]).unlink()
    with pytest.raises(DataError, match="the cache has 1 of the 2 files of data/train"):
        texts("owner/rows")
    (cached / shards[2]).unlink()
    with pytest.raises(DataError, match="the cache has no split 'train'"):
        texts("owner/rows")
