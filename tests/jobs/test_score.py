import csv
import json
import math
import re
from functools import partial

import pyarrow.parquet
import pytest
import torch
from tiny import chat, save_weights, write_rows
from transformers import AutoTokenizer

from padwise import Scorer
from padwise.jobs.inference import run_job
from padwise.jobs.kinds import SCORE
from padwise.jobs.output import Output
from padwise.jobs.scoring import score_rows
from padwise.records.options import ReadOptions
from padwise.records.source import Source


def alone(model, tokenizer, context, continuation):
    """transformers' log-probability of the continuation, and its number of tokens."""
    ids = tokenizer(context + continuation, return_tensors="pt").input_ids
    first = max(len(tokenizer(context).input_ids), 1)
    logprobs = model(ids).logits[0, first - 1 : -1].log_softmax(-1).gather(1, ids[0, first:, None])
    return {"logprob": pytest.approx(logprobs.sum().item(), abs=1e-3), "tokens": len(logprobs)}


@torch.no_grad()
def test_every_row_and_answer_is_scored_as_in_transformers(padwise, folder, tmp_path):
    model, tokenizer = save_weights(folder), AutoTokenizer.from_pretrained(folder)
    rows = [
        {"id": "a", "text": "the user asks"},
        {"id": "b", "messages": chat("Hi", "12 apples")},
        {"id": "c", "prompt": "Hi", "chosen": "12 apples", "rejected": "34 pears"},
        {"id": "d", "prompt": "Hi"},
        {"id": "e"},
    ]
    write_rows(tmp_path / "in.jsonl", rows)
    status, out, _ = padwise("score", folder, "in.jsonl", "-o", "out.parquet", "--keep", "id", "--logprobs")
    text, reply, pair, *failed = found = pyarrow.parquet.read_table(tmp_path / "out.parquet").to_pylist()

    prompt = tokenizer.apply_chat_template(chat("Hi"), tokenize=False, add_generation_prompt=True)
    apples, pears = (alone(model, tokenizer, prompt, f"{each}<|im_end|>") for each in ("12 apples", "34 pears"))
    assert (status, [row["id"] for row in found]) == (1, list("abcde"))
    assert text == text | alone(model, tokenizer, "", "the user asks")
    assert reply == reply | apples
    assert pair["answers"] == [
        {"name": "chosen", **apples, "error": None},
        {"name": "rejected", **pears, "error": None},
    ]
    assert pair["logprob"] == pytest.approx(sum(each["logprob"] for each in pair["answers"]))
    assert tokenizer.decode(pair["token_ids"]) == "12 apples<|im_end|>34 pears<|im_end|>"
    assert [(row["logprob"], row["tokens"], row["error"][:15]) for row in failed] == [
        (None, 0, f"in.jsonl, row {number}") for number in (4, 5)
    ]
    logprobs = [each for row in found for each in row["logprobs"]]
    perplexity = float(re.search(r"perplexity +([\d,.]+)", out)[1].replace(",", ""))
    assert perplexity == pytest.approx(math.exp(-sum(logprobs) / len(logprobs)), rel=1e-4)
    assert f"{len(logprobs)} scored" in out


def test_a_resumed_run_gives_the_same_file_and_perplexity(folder, tmp_path):
    save_weights(folder)
    rows = [{"question": "Hi", "solutions": ["a", "b c"]}, {"input_ids": [5]}, {"text": "the user"}]
    source = Source.of([str(write_rows(tmp_path / "in.jsonl", rows))], ReadOptions())
    work = partial(score_rows, Scorer(folder), gives_each_token=False)

    def interrupted(rows):
        yield next(work(rows))
        raise KeyboardInterrupt

    def run(work, name):
        output = Output.of(str(tmp_path / name), SCORE, [])
        return run_job(lambda: work, source, output, {"a": 1}, restart=False, overwrite=False, cluster=None)

    with pytest.raises(KeyboardInterrupt):
        run(interrupted, "resumed.csv")
    resumed, whole = run(work, "resumed.csv"), run(work, "whole.csv")
    assert (resumed.resumed, resumed.totals) == (1, whole.totals)
    assert (tmp_path / "resumed.csv").read_bytes() == (tmp_path / "whole.csv").read_bytes()
    group, failed, _ = csv.DictReader((tmp_path / "whole.csv").read_text().splitlines())
    assert list(group) == ["index", "logprob", "tokens", "answers", "error"]
    assert [each["name"] for each in json.loads(group["answers"])] == ["answer 1", "answer 2"]
    assert failed["logprob"] == ""


@pytest.mark.parametrize(("logprob", "tokens", "lines"), [(None, 0, []), (-1e4, 2, ["inf"]), (-2.0, 2, ["2.7183"])])
def test_perplexity_of_nothing_and_of_the_impossible(logprob, tokens, lines):
    entry = {"result": {"logprob": logprob, "tokens": tokens}}
    assert [text.split(", ")[0] for _, text in SCORE.totals(iter([entry]))] == lines


@pytest.mark.thorough
@pytest.mark.parametrize(("command", "empty"), [("score", "1 row had no text, at index 1"), ("generate", "2 rows had")])
def test_an_answer_to_an_empty_prompt_is_text_where_it_is_read(padwise, folder, tmp_path, command, empty):
    save_weights(folder)
    write_rows(tmp_path / "in.jsonl", [{"prompt": "", "completion": answer} for answer in ("12 apples", " ")])
    assert empty in padwise(command, folder, "in.jsonl", "-o", "out.jsonl")[2]
