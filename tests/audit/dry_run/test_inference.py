"""`padwise dry-run` on scripts that only generate, score or embed."""

import json
import re

import pytest
from dry_runs import LOAD, needs_linux, serious
from tiny import edit

pytestmark = [needs_linux, pytest.mark.slow]

GENERATE = """
def answer(side="left", opened=True, ending="", **settings):
    prompts = [each[:1] for each in chats[:2]]
    texts = tokenizer.apply_chat_template(prompts, tokenize=False, add_generation_prompt=opened)
    batch = tokenizer([text + ending for text in texts], padding=True, padding_side=side, return_tensors="pt")
    return batch, model.generate(**batch, **{"max_new_tokens": 3} | settings)
"""
FAULTS = [
    ("answer(side='right')", "right-pad-generation"),
    ("answer(opened=False)", "prompt-not-ready"),
    ("answer(ending='</s>')", "prompt-not-ready"),
    ("answer(eos_token_id=tokenizer.eos_token_id)", "wrong-stop-ids"),
    ("answer(suppress_tokens=[302, 304])", "wrong-stop-ids"),
    ("answer(max_new_tokens=None)", "answer-has-no-room"),
    ("answer(max_new_tokens=None, max_length=40)", "generation-depends-on-pads"),
    ("answer(pad_token_id=0)", "generation-depends-on-pads"),
    ("batch, out = answer(); tokenizer.decode(out[0, batch.attention_mask[0].sum() :])", "generation-depends-on-pads"),
]


def serious_by_batch(report):
    """The calls of `generate` are numbered before the other calls."""
    return {
        (int(re.search(r"of batch (\d+)", place["excerpt"])[1]), finding["rule"])
        for finding in report["findings"]
        for place in finding["locations"]
        if finding["severity"] != "note"
    }


def test_each_call_of_generate_is_checked_with_the_settings_that_it_got(dry_run):
    right = "batch, out = answer(); tokenizer.batch_decode(out[:, batch.input_ids.shape[1] :])"
    script = LOAD + GENERATE + "\n".join([*(call for call, _ in FAULTS), right])
    status, report, _ = dry_run(script, "--batches=10")
    assert (status, serious_by_batch(report)) == (1, {(number, rule) for number, (_, rule) in enumerate(FAULTS, 1)})


def test_a_script_that_only_generates_is_stopped_after_its_first_calls(dry_run):
    status, report, _ = dry_run(LOAD + GENERATE + "while True: answer()")
    assert (status, serious(report), report["compared"]["uses"]) == (0, [], {"generation": 4})
    assert "no sign of training" in report["held_back"]["running"][0]


@pytest.mark.parametrize(
    ("result", "found"),
    [
        ("model.model(**batch).last_hidden_state.mean(1)", ["pad-pooled"]),
        ("(model.model(**batch).last_hidden_state * real[..., None]).sum(1) / real.sum(1, keepdim=True)", []),
        ("(model.model(**batch).last_hidden_state * real[..., None]).mean(1)", ["pad-pooled"]),
        ("torch.tensor(model.model(**batch).last_hidden_state.numpy().mean(1))", ["unchecked-batch"]),
        ("((model.model(**batch).last_hidden_state - 9) * real[..., None]).amax(1)", ["pad-pooled"]),
        ("scores(batch).sum(1)", ["pad-trained"]),
        ("(scores(batch) * real[:, 1:]).sum(1)", []),
    ],
    ids=["mean-over-pads", "mean", "divides-by-width", "in-numpy", "maximum-over-zeros", "pads-scored", "scores"],
)
def test_what_a_script_pools_or_scores_is_followed(dry_run, result, found):
    script = f"""
def scores(batch):
    return model(**batch).logits[:, :-1].log_softmax(2).gather(2, batch.input_ids[:, 1:, None])[..., 0]

batch = tokenizer.pad(rows[:3], return_tensors="pt")
real = batch.attention_mask
with torch.inference_mode():
    print(({result}).numpy())
"""
    _, report, _ = dry_run(LOAD + script)
    assert serious(report) == found


def test_each_step_of_decoding_must_carry_on_from_the_first(dry_run):
    script = """
def decode(mask_of=lambda mask: mask, positions_of=lambda mask: mask.sum(1, keepdim=True) - 1):
    prompts = [each[:1] for each in chats[:2]]
    tokenizer.padding_side = "left"
    batch = tokenizer.apply_chat_template(prompts, add_generation_prompt=True, padding=True, return_tensors="pt")
    mask = batch.attention_mask
    out = model(**batch, position_ids=(mask.cumsum(1) - 1).clamp(min=0))
    for _ in range(3):
        mask, ids = torch.nn.functional.pad(mask, (0, 1), value=1), out.logits[:, -1:].argmax(2)
        out = model(ids, mask_of(mask), positions_of(mask), out.past_key_values)

with torch.no_grad():
    decode(lambda mask: None)
    decode(lambda mask: mask[:, -1:])
    decode(positions_of=lambda mask: None)
    decode()
answer(num_beams=2)
usual = model.prepare_inputs_for_generation
forget = lambda given: given | {"attention_mask": None} if given["input_ids"].shape[1] == 1 else given
model.prepare_inputs_for_generation = functools.wraps(usual)(lambda *args, **kwargs: forget(usual(*args, **kwargs)))
answer()
"""
    _, report, _ = dry_run("import functools" + LOAD + GENERATE + script, "--batches=8")
    assert serious_by_batch(report) == {(number, "decoding-step-differs") for number in (2, 3, 4, 5)}


def test_a_special_token_that_the_model_sampled_may_stand_in_its_next_prompt(dry_run):
    script = """
tokenizer.add_tokens(["<|box|>"], special_tokens=True)
ids = tokenizer.apply_chat_template(chats[0][:1], add_generation_prompt=True, return_tensors="pt").input_ids
ids = model.generate(ids, max_new_tokens=2, prefix_allowed_tokens_fn=lambda *_: [305])
rest = tokenizer("<|im_end|>\\n<|im_start|>user\\nGo on<|im_end|>\\n<|im_start|>assistant\\n", return_tensors="pt")
model.generate(torch.cat([ids, rest.input_ids], 1), max_new_tokens=2)
"""
    _, report, _ = dry_run(LOAD + script)
    assert (serious(report), report["compared"]["uses"]) == ([], {"generation": 2})


def test_a_reward_models_tokenizer_is_not_taken_for_the_policys(dry_run):
    other = 'other = hf.AutoTokenizer.from_pretrained("model"); other.add_tokens([f"<{n}>" for n in range(99)])\n'
    status, report, _ = dry_run(LOAD + other + GENERATE + "answer()")
    assert (status, serious(report)) == (0, [])


def test_tokens_that_follow_a_cached_prefix_are_checked_with_it(dry_run):
    script = """
system = [{"role": "system", "content": "Be brief."}]
prefix = tokenizer.apply_chat_template(system, return_tensors="pt").input_ids
with torch.no_grad():
    cache = model(prefix, use_cache=True).past_key_values
    for each in chats[:2]:
        ids = torch.tensor([tokenizer.apply_chat_template(system + each[:1], add_generation_prompt=True).input_ids])
        model(ids[:, prefix.shape[1] :], None, None, copy.deepcopy(cache))
"""
    _, report, _ = dry_run(LOAD + script)
    assert (serious(report), report["compared"]["references"]) == ([], {"the chat template": 2})


@pytest.mark.parametrize(("mode", "found"), [("lasttoken", ["pooling-differs"]), ("mean_tokens", [])])
def test_a_script_must_pool_as_the_models_files_say(project, dry_run, mode, found):
    (project / "model/1_Pooling").mkdir()
    edit(project / "model/1_Pooling/config.json", **{f"pooling_mode_{mode}": True})
    modules = [{"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"}]
    (project / "model/modules.json").write_text(json.dumps(modules))
    pool = "with torch.no_grad(): print(model.model(torch.tensor([rows[0]['input_ids']]))[0].mean(1))"
    assert serious(dry_run(LOAD + pool)[1]) == found


def test_a_cache_must_belong_to_its_prompt_and_a_translation_has_no_prompt_to_cut(dry_run):
    script = """
cache = hf.DynamicCache()
ask = lambda each: tokenizer.apply_chat_template(each, add_generation_prompt=True, return_tensors="pt")
for messages in (chats[0][:1], [*chats[0], chats[1][0]], chats[15][:1]):
    model.generate(**ask(messages), past_key_values=cache, max_new_tokens=1)
sizes = {"vocab_size": 320, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
t5 = hf.T5ForConditionalGeneration(hf.T5Config(**sizes, eos_token_id=302, pad_token_id=300, decoder_start_token_id=300))
batch = tokenizer("the user asks and the assistant answers", return_tensors="pt")
tokenizer.batch_decode(t5.generate(**batch, max_new_tokens=20)[:, batch.input_ids.shape[1] :])
"""
    _, report, _ = dry_run(LOAD + script)
    assert serious_by_batch({"findings": report["findings"][:1]}) == {(3, "stale-cache")}
    assert "answer-has-no-room" in serious(report)
