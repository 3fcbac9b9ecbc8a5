"""Rollouts, right and wrong: against the ids that a tiny model sampled, and as rows of a file."""

from dataclasses import dataclass, replace
from functools import cache
from types import SimpleNamespace

import jinja2
import numpy as np
import pytest
import torch
import transformers
import trl
from tiny import BOS, END, EOS, PAD, START, chat, random_model, write_chat_model
from trl_templates import TEMPLATES, cases, text_of, write_llama

from padwise import check, check_batch
from padwise.audit.measure.batch.examined import Execution
from padwise.audit.measure.batch.reading import read_recorded
from padwise.audit.measure.batch.rollouts.runs import read_samples, with_samples
from padwise.audit.measure.reference.reference import Reference
from padwise.audit.recorder.generated import generation_settings
from padwise.audit.recorder.samples import samples_of_generate
from padwise.audit.rules.batch_runner import audit_batches
from padwise.checkpoint.reading import read_checkpoint

X = -100
RESULT = "\n<|im_start|>user\n14:05<|im_end|>\n<|im_start|>assistant\n"
QUESTIONS = ["When?", "What is the time now?", "And where?", "How late is it?"]


class Policy:
    """A tiny model that is made to sample given ids. It keeps what a dry run would record of them."""

    def __init__(self, folder):
        self.folder, self.tokenizer = folder, transformers.AutoTokenizer.from_pretrained(folder)
        self.model = random_model("llama", transformers.AutoModelForCausalLM, num_hidden_layers=1)
        self.reference = Reference(read_checkpoint(folder))
        self._sampled = cache(self._sampled)

    def ids(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def letters(self, text):
        """An id for each letter, which is not how the tokenizer would write the text."""
        return [each for letter in text for each in self.ids(letter)]

    def prompt(self, *texts):
        return self.ids(self.tokenizer.apply_chat_template(chat(*texts), tokenize=False, add_generation_prompt=True))

    def record(self, prompt, ids):
        return self._sampled(tuple(prompt), tuple(ids))

    def _sampled(self, prompt, ids):
        config = transformers.GenerationConfig(max_new_tokens=len(ids), eos_token_id=[EOS, END], pad_token_id=PAD)
        given = torch.tensor([prompt])
        output = self.model.generate(
            given,
            config,
            attention_mask=torch.ones_like(given),
            prefix_allowed_tokens_fn=lambda _, seen: [ids[len(seen) - len(prompt)]],
        )
        seen = {"generation": generation_settings(config, None, {}, self.model)}
        return list(samples_of_generate(output, {"input_ids": [list(prompt)], "seen": seen}, "policy"))


@pytest.fixture(scope="module")
def policy(tmp_path_factory):
    return Policy(write_chat_model(tmp_path_factory.mktemp("rollouts") / "model"))


@dataclass(frozen=True)
class Episode:
    """Two samples with a tool's result between them, as they are trained."""

    prompt: list
    first: list
    gap: list
    second: list

    @property
    def ids(self):
        return self.prompt + self.first + self.gap + self.second

    @property
    def mask(self):
        return [0] * len(self.prompt) + [1] * len(self.first) + [0] * len(self.gap) + [1] * len(self.second)


def episodes(policy, first=None, gap=RESULT, second=None):
    first, second = first or [*policy.letters("the user"), END], second or [*policy.letters("12 apples"), END]
    return [Episode(policy.prompt(each), first, policy.ids(gap), second) for each in QUESTIONS[:2]]


def samples_of(policy, sampled):
    turns = (((each.prompt, each.first), (each.prompt + each.first + each.gap, each.second)) for each in sampled)
    return [sample for pair in turns for prompt, ids in pair for sample in policy.record(prompt, ids)]


def batch_of(rows, side="right"):
    width = max(len(ids) for ids, _ in rows)

    def padded(values, filler):
        fill = [filler] * (width - len(values))
        return values + fill if side == "right" else fill + values

    return {
        "input_ids": [padded(ids, PAD) for ids, _ in rows],
        "attention_mask": [padded([1] * len(ids), 0) for ids, _ in rows],
        "labels": [padded([each if on else X for each, on in zip(ids, mask, strict=True)], X) for ids, mask in rows],
    }


def audit(policy, samples, batch, **seen):
    seen = {"use": "train", "is_sampled": False, "lowers_tokens": True} | seen
    parsed = [read_recorded(batch | {"seen": seen}, policy.reference)]
    parsed = with_samples(parsed, read_samples(samples, "policy", policy.reference), policy.reference)
    return audit_batches(parsed, policy.reference, (), Execution())


def said(findings, *severities):
    return [f"{each.rule}: {each.message}" for each in findings if each.severity in severities]


def assert_found(findings, expected):
    found = said(findings, "error", "warning")
    assert len(found) == len(expected), found
    for rule, words in expected:
        assert any(each.startswith(rule) and words in each for each in found), found


def as_sampled(policy, each):
    return each.ids, each.mask


def changed(**parts):
    def trained(policy, each):
        each = replace(each, **{name: change(policy, getattr(each, name)) for name, change in parts.items()})
        return each.ids, each.mask

    return trained


def masked(change):
    return lambda _, each: (each.ids, change(each))


def again(policy, ids):
    return [*policy.ids(policy.tokenizer.decode(ids, skip_special_tokens=True).strip()), END]


def junk(policy):
    return [START, PAD, 129, BOS, *policy.letters("user\n"), START, 200, 131]


CHANGED, MASK, NO_EOS, MARKERS = "sample-changed", "sample-mask-wrong", "eos-not-trained", "special-tokens-differ"
# How the episodes are sampled, how each is then trained, and the findings.
SAMPLED = {
    "as sampled": ({}, as_sampled, []),
    "junk": ({"first": lambda p: [*junk(p), END], "second": lambda p: [*junk(p), EOS]}, as_sampled, []),
    "another stop id": ({"first": lambda p: [*p.letters("so"), EOS]}, as_sampled, []),
    "only a stop id": ({"first": lambda _: [END], "second": lambda _: [END]}, as_sampled, []),
    "cut, and closed by the script": ({"first": junk, "gap": "<|im_end|>" + RESULT, "second": junk}, as_sampled, []),
    "a result within the reply": ({"first": junk, "gap": " <result>14:05</result> "}, as_sampled, []),
    "the next reply is begun": ({"gap": RESULT + "It is"}, as_sampled, []),
    "a new system message": ({"gap": "\n<|im_start|>system\nHurry.<|im_end|>" + RESULT}, as_sampled, []),
    "cut by the trainer": ({}, changed(second=lambda _, ids: ids[:4]), []),
    "the first turn alone": ({}, changed(gap=lambda *_: [], second=lambda *_: []), []),
    "only the last turn trained": ({}, masked(lambda e: [0] * (len(e.ids) - len(e.second)) + [1] * len(e.second)), []),
    "chosen tokens": ({}, masked(lambda each: [on * (at % 3 == 0) for at, on in enumerate(each.mask)]), []),
    "retokenized": ({}, changed(first=again), [(CHANGED, "retokenized")]),
    "the last turn retokenized": ({}, changed(second=again), [(CHANGED, "retokenized")]),
    "junk retokenized": ({"first": lambda p: [*junk(p), END]}, changed(first=again), [(CHANGED, "retokenized")]),
    "trimmed": ({"first": lambda p: [*p.ids("So.\n"), END]}, changed(first=again), [(CHANGED, "retokenized")]),
    "reasoning dropped": (
        {"first": lambda p: [*p.ids("<think>Hm.</think>It is late."), END]},
        changed(first=lambda p, _: [*p.ids("It is late."), END]),
        [(CHANGED, "drops its reasoning")],
    ),
    "only a short answer kept": (
        {"second": lambda p: [*p.ids("<think>Hm.</think>12"), END]},
        changed(second=lambda p, _: [*p.ids("12"), END]),
        [(CHANGED, "drops its reasoning")],
    ),
    "another prompt": ({}, changed(prompt=lambda p, _: p.prompt("Who?")), [(CHANGED, "after another text")]),
    "a prompt retokenized": (
        {},
        changed(prompt=lambda p, ids: ids[:1] + p.letters("user") + ids[1 + len(p.ids("user")) :]),
        [(CHANGED, "after other ids")],
    ),
    "a result cut": ({}, changed(gap=lambda p, _: p.ids(RESULT.replace(":05", ""))), [(CHANGED, "another text")]),
    "stop id lost": ({}, changed(second=lambda _, ids: ids[:-1]), [(NO_EOS, "is gone")]),
    "stop id doubled": ({}, changed(second=lambda _, ids: [*ids, END]), [(MASK, "second EOS")]),
    "stop id masked": ({}, masked(lambda each: [*each.mask[:-1], 0]), [(NO_EOS, "without the stop id")]),
    "ending added": ({"second": junk}, changed(second=lambda _, ids: [*ids, END]), [(MASK, "cut off before it")]),
    "result trained": ({}, masked(lambda e: [int(at >= len(e.prompt)) for at in range(len(e.ids))]), [(MASK, "tool")]),
    "prompt trained": ({}, masked(lambda each: [1] * len(each.ids)), [(MASK, "prompt too"), (MASK, "tool")]),
    "mask late": ({}, masked(lambda each: [0, *each.mask[:-1]]), [(MASK, "never sampled"), (MASK, "left out")]),
    "mask early": ({}, masked(lambda each: [*each.mask[1:], 0]), [(MASK, "never sampled"), (NO_EOS, "without")]),
    "newline lost": ({"gap": RESULT[1:]}, as_sampled, [("white-space-differs", "stands nothing")]),
    "newline doubled": ({"gap": "\n" + RESULT}, as_sampled, [("white-space-differs", r"'\n\n'")]),
    "turn end doubled": ({"gap": "<|im_end|>" + RESULT}, as_sampled, [(MARKERS, "<|im_end|> stands")]),
    "cut, and not closed": ({"first": junk}, as_sampled, [(MARKERS, "<|im_end|> is missing")]),
    "no next header": ({"gap": RESULT.rpartition("<|im_start|>")[0]}, as_sampled, [(MARKERS, "assistant is missing")]),
    "a second BOS": ({"gap": "\n<s>" + RESULT[1:]}, as_sampled, [(MARKERS, "opens again")]),
}
# What a file can show of the same episodes, where that is not what their samples show.
IN_A_FILE = dict.fromkeys([name for name, case in SAMPLED.items() if CHANGED in dict(case[2])], ()) | {
    "stop id lost": (),  # as if both rows were cut
    "ending added": (),
    "prompt trained": [(MASK, "after the stop id")],
    "result trained": [(MASK, "after the stop id")],
    "stop id masked": [(NO_EOS, "just before")],
    "mask late": [(MASK, "after the stop id"), (MASK, "left out")],
    "mask early": [(NO_EOS, "just before"), ("white-space-differs", "stands nothing")],
}


def sampled_and_trained(policy, name):
    given, train, _ = SAMPLED[name]
    sampled = episodes(policy, **{key: value(policy) if callable(value) else value for key, value in given.items()})
    return sampled, [train(policy, each) for each in sampled]


@pytest.mark.parametrize("name", SAMPLED)
def test_a_batch_is_held_against_the_samples(policy, name):
    sampled, rows = sampled_and_trained(policy, name)
    for side in ["right"] if SAMPLED[name][2] else ["right", "left"]:
        found = audit(policy, samples_of(policy, sampled)[::-1], batch_of(rows, side))
        assert_found(found.outcome[0], SAMPLED[name][2])
        assert (found.compared.sampled, found.compared.seen_sampling) == (2, 2)


def stored(sampled, rows):
    """The rows as verl's agent loop returns them."""
    sizes = [len(each.prompt) for each in sampled]
    return [
        {"prompt_ids": ids[:size], "response_ids": ids[size:], "response_mask": mask[size:]}
        for size, (ids, mask) in zip(sizes, rows, strict=True)
    ]


@pytest.mark.thorough
@pytest.mark.parametrize("name", [name for name in SAMPLED if not {"prompt", "chosen"} & {*name.split()}])
def test_a_file_is_checked_as_far_as_its_masks_show(policy, name):
    report = check(policy.reference.checkpoint, stored(*sampled_and_trained(policy, name)))
    assert_found(report.findings, IN_A_FILE.get(name, SAMPLED[name][2]))
    assert "Left unchecked: the sampled ids." in str(report)


def test_a_files_findings_name_its_own_columns(policy):
    sampled, rows = sampled_and_trained(policy, "result trained")
    finding = check(policy.folder, stored(sampled, rows)).findings[0]
    assert (finding.rule, finding.locations[0].excerpt) == (MASK, f"response_ids[{len(sampled[0].first)}]")


@pytest.mark.thorough
def test_what_only_a_whole_file_shows(policy):
    def found(*rows):
        return check(
            policy.reference.checkpoint, [{"prompt_ids": policy.prompt("Hi"), **each} for each in rows]
        ).findings

    ended, cut = {"completion_ids": [7, 8, END]}, {"completion_ids": [7, 8, 9, 9], "completion_mask": [0] * 4}
    assert_found(found(ended, cut), [])
    assert_found(found(cut, cut), [(MASK, "Every sample is masked")])
    assert_found(found(*({"completion_ids": [7] * size} for size in (5, 5, 5, 4))), [])
    assert_found(found(*({"completion_ids": [7] * size} for size in (5, 4, 3))), [(NO_EOS, "No rollout ends")])
    padded = {"response_ids": [7, END, PAD], "response_attention_mask": [1, 1, 0], "response_mask": [1, 1, 1]}
    assert_found(found(padded), [(MASK, "on the pads")])
    unready = policy.ids("<|im_start|>user\nHi<|im_end|>\n")
    assert_found(found(ended | {"prompt_ids": unready}), [("prompt-not-ready", "generation prompt")])


def test_the_drawing_shows_what_was_sampled(policy):
    sampled, rows = sampled_and_trained(policy, "retokenized")
    (finding,) = audit(policy, samples_of(policy, sampled), batch_of(rows)).outcome[0]
    trained, was, *_, mark = finding.drawing
    assert (trained[mark.index("^") :].split()[0], was.split()[:4]) == ("the", ["sampled", "t", "h", "e"])


def test_one_example_for_each_turn_may_render_earlier_turns_again(policy):
    samples, rows = [], []
    for each in episodes(policy, first=[*junk(policy), *policy.letters("the user"), END]):
        for is_skipping in (True, False):
            text = policy.tokenizer.decode(each.first[:-1], skip_special_tokens=is_skipping)
            context = each.prompt + policy.ids(text + "<|im_end|>" + RESULT)
            for prompt, ids in ((each.prompt, each.first), (context, each.second)):
                samples += policy.record(prompt, ids)
                rows.append((prompt + ids, [0] * len(prompt) + [1] * len(ids)))
    assert audit(policy, samples, batch_of(rows)).outcome[0] == []


def test_rows_that_are_masked_whole_pads_in_the_middle_and_hidden_sampled_pads(policy):
    sampled = episodes(policy, first=[*junk(policy), END])
    batch = batch_of([(sampled[0].ids, [0] * len(sampled[0].ids)), (sampled[1].ids, sampled[1].mask)])
    at = len(sampled[1].prompt)
    for key, filler in (("input_ids", PAD), ("labels", X)):
        batch[key] = [[*batch[key][0], filler], [*batch[key][1][:at], filler, *batch[key][1][at:]]]
    batch["attention_mask"] = [[int(each != PAD) for each in row] for row in batch["input_ids"]]
    assert audit(policy, samples_of(policy, sampled), batch).outcome[0] == []


def test_pads_and_shifted_labels_are_found_beside_samples(policy):
    sampled, rows = sampled_and_trained(policy, "as sampled")
    batch, samples = batch_of(rows), samples_of(policy, sampled)
    moved = batch | {"labels": [[*row[1:], X] for row in batch["labels"]]}
    assert_found(audit(policy, samples, moved).outcome[0], [("labels-misaligned", "too far left")])
    batch["labels"][0][len(rows[0][0])] = PAD
    assert_found(audit(policy, samples, batch).outcome[0], [(MASK, "pads")])


@pytest.mark.parametrize("name", ["junk", "retokenized", "newline lost"])
def test_a_flat_row_of_rollouts(policy, name):
    sampled, rows = sampled_and_trained(policy, name)
    batch = batch_of([tuple(one + other for one, other in zip(*rows, strict=True))]) | {"attention_mask": None}
    batch |= {"position_ids": [[at for ids, _ in rows for at in range(len(ids))]], "use_cache": False}
    assert_found(audit(policy, samples_of(policy, sampled), batch).outcome[0], SAMPLED[name][2])
    leaking = audit(policy, samples_of(policy, sampled), batch | {"use_cache": True}).outcome[0]
    assert "packing-leaks" in [each.rule for each in leaking]


def test_supervised_training_on_samples_is_no_fault(policy):
    supervised = {"lowers_tokens": False, "loss_weight": 1.0}
    sampled, rows = sampled_and_trained(policy, "retokenized")
    samples = samples_of(policy, sampled)
    findings = audit(policy, samples, batch_of(rows), **supervised).outcome[0]
    assert [(each.rule, each.severity) for each in findings] == [(CHANGED, "note")]
    whole = [(each.ids, [1] * len(each.ids)) for each in sampled]
    assert audit(policy, samples, batch_of(whole), **supervised).outcome[0] == []
    teachers = [each | {"model": "teacher"} for each in samples]
    assert audit(policy, teachers, batch_of(rows), lowers_tokens=False).outcome[0] == []
    assert [(each.rule, each.severity) for each in audit(policy, teachers, batch_of(rows)).outcome[0]] == [
        (CHANGED, "note")
    ]


def test_rewards_for_a_text_that_was_never_sampled_are_not_passed(policy):
    sampled, action = episodes(policy), [*policy.ids("go left"), END]
    rows = [(each.prompt + action, [0] * len(each.prompt) + [1] * len(action)) for each in sampled]
    for lowers, severity in ((True, "warning"), (False, "note")):
        findings = audit(policy, samples_of(policy, sampled), batch_of(rows), lowers_tokens=lowers).outcome[0]
        assert [(each.rule, each.severity) for each in findings] == [("unchecked-samples", severity)]


def test_a_clipped_token_is_no_fault_and_a_hidden_result_is(policy):
    sampled = episodes(policy)
    rows, samples = [(each.ids, each.mask) for each in sampled], samples_of(policy, sampled)
    clipped = [(rows[0][0], [*rows[0][1][:-1], 0]), rows[1]]
    assert audit(policy, samples, batch_of(clipped)).outcome[0] == []
    batch = batch_of(rows)
    for row, each in enumerate(sampled):
        start = len(each.prompt + each.first)
        batch["attention_mask"][row][start : start + len(each.gap)] = [0] * len(each.gap)
    assert_found(audit(policy, samples, batch).outcome[0], [(MASK, "attention mask hides")])


def test_an_evaluation_that_answers_as_the_data_does_is_unrelated(policy):
    answer = [*policy.ids("It is five past two."), END]
    rows = [((ids := policy.prompt(each)) + answer, [0] * len(ids) + [1] * len(answer)) for each in QUESTIONS]
    samples = [sample for each in QUESTIONS for sample in policy.record(policy.prompt(each), answer[:7])]
    found = audit(policy, samples, batch_of(rows), lowers_tokens=False, loss_weight=1.0)
    assert (found.outcome[0], found.compared.sampled) == ([], 0)


def test_samples_that_were_not_seen_are_not_passed(policy):
    sampled, rows = sampled_and_trained(policy, "as sampled")
    others = policy.record(policy.prompt("Who?"), [7, END])
    for samples, expected in (([], ["note"]), (others, ["error"]), (samples_of(policy, sampled), [])):
        findings = audit(policy, samples, batch_of(rows), is_sampled=True).outcome[0]
        assert [(each.rule, each.severity) for each in findings] == [("unchecked-samples", each) for each in expected]


def test_check_batch_compares_what_stands_between_samples(policy):
    for gap, expected in ((RESULT, []), (RESULT[1:], [("white-space-differs", "nothing")])):
        each = episodes(policy, gap=gap, second=junk(policy))[0]
        assert_found(check_batch(batch_of([(each.ids, each.mask)] * 3), policy.folder).findings, expected)


def test_a_pad_after_a_stop_string_is_not_taken_for_a_stop_id(policy):
    prompt, wanted = policy.prompt("Hi"), [policy.letters("so.xx"), policy.letters("then.")]
    config = transformers.GenerationConfig(max_new_tokens=5, eos_token_id=END, pad_token_id=END, stop_strings=".")
    output = policy.model.generate(
        torch.tensor([prompt] * 2),
        config,
        attention_mask=torch.ones(2, len(prompt)),
        tokenizer=policy.tokenizer,
        prefix_allowed_tokens_fn=lambda row, seen: [wanted[row][len(seen) - len(prompt)]],
    )
    seen = {"generation": generation_settings(config, None, {}, policy.model)}
    samples = list(samples_of_generate(output, {"input_ids": [prompt] * 2, "seen": seen}, "policy"))
    rows = [(prompt + ids, [0] * len(prompt) + [1] * len(ids)) for ids in (wanted[0][:3], wanted[1])]
    assert (samples[0]["ids"][-1], audit(policy, samples, batch_of(rows)).outcome[0]) == (END, [])


CALL = {"type": "function", "function": {"name": "clock", "arguments": {}}}
RESULTS = [{"role": "tool", "name": "clock", "content": each} for each in ("14:05", "14:06")]


def tool_suffix(tokenizer, stops, results):
    """What TRL's GRPO appends to a sampled call."""
    trainer = SimpleNamespace(_is_vlm=False, processing_class=tokenizer, _tokenizer=tokenizer, eos_token_ids=stops)
    vars(trainer).update(chat_template=None, chat_template_kwargs={})
    return trl.GRPOTrainer._get_tool_suffix_ids(trainer, results)


FAMILIES = [each for each in cases([name for name in TEMPLATES if "tool_calls" in text_of(name)]) if each in TEMPLATES]


@pytest.mark.thorough
@pytest.mark.parametrize("name", FAMILIES)
def test_what_trl_appends_to_a_call_is_right_and_a_second_ending_is_not(name, tmp_path):
    _, tokenizer = write_llama(tmp_path, name)
    reference = Reference(read_checkpoint(tmp_path))
    ending = reference.checkpoint.chat_format.call or reference.checkpoint.chat_format.reply
    stop = tokenizer.convert_tokens_to_ids(ending.last)
    for results in (RESULTS[:1], RESULTS):
        try:
            gap = tool_suffix(tokenizer, [stop], results)
        except (ValueError, TypeError, jinja2.TemplateError):
            continue  # The template takes one result at a time, or TRL cannot go on from a call under it.
        prompt = np.array(tokenizer.apply_chat_template(chat("When?"), add_generation_prompt=True)["input_ids"])
        assert reference.chats.compare_after_sample(np.array(gap), stop, prompt) == [], tokenizer.decode([stop, *gap])
        assert reference.chats.compare_after_sample(np.array([stop, *gap]), stop, prompt)


@pytest.mark.thorough
def test_a_second_system_prompt_and_results_in_two_turns(tmp_path):
    _, tokenizer = write_llama(tmp_path, "qwen2_5")
    stop = tokenizer.convert_tokens_to_ids("<|im_end|>")
    prompt = tokenizer.apply_chat_template(chat("When?"), add_generation_prompt=True)["input_ids"]
    first, second = (tool_suffix(tokenizer, [stop], [each]) for each in RESULTS)
    alone = tokenizer.apply_chat_template(RESULTS, add_generation_prompt=True)["input_ids"]
    for gap, expected in (
        (tool_suffix(tokenizer, [stop], RESULTS), []),
        (first[: first.index(stop) + 1] + second, [(MARKERS, "turns of their own")]),
        (first[:1] + alone, [(MARKERS, "opens again")]),
    ):
        row = {"prompt_ids": prompt, "completion_ids": [7, stop, *gap, 8, stop]}
        findings = check(tmp_path, [row | {"tool_mask": [1, 1, *[0] * len(gap), 1, 1]}]).findings
        assert_found([each for each in findings if each.rows], expected)
