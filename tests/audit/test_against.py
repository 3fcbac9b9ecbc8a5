"""`check --against` on weights, loss and tool calls; and what `check` may not pass, having not looked at it."""

import shutil

import gguf
import peft
import pytest
import torch
import transformers as hf
from faults import adds_bos, config, remove, template, tokenizer_config
from gguf_files import write_gguf
from hub_models import SMOL, SMOL_BASE, T5
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from tiny import BOS, CHATML, END, chat, edit, random_model, save_weights, slow, write_chat_model
from tokenizers import Tokenizer
from trl_templates import TEMPLATES, text_of, write_model

from padwise import PadwiseError, add_tokens, check, fix
from padwise.audit.measure.samples import REPLIES
from padwise.checkpoint.reading import read_checkpoint
from padwise.runtime.adapters import attached, merged

INPUT = "model.embed_tokens.weight"
UP, DOWN, QUERY = (f"model.layers.{each}_proj.weight" for each in ("0.mlp.up", "1.mlp.down", "1.self_attn.q"))


def verdicts(report):
    return [(each.rule, each.severity) for each in report.findings if each.severity != "note"]


def states(report):
    return {each["name"]: each["state"] for each in report.to_dict()["against"]["weights"]["tensors"]}


def copy_of(base, change=lambda stored: None, name="copy"):
    copy = shutil.copytree(base, base.with_name(name))
    torch.manual_seed(1)
    change(stored := load_file(copy / "model.safetensors"))
    save_file(stored, copy / "model.safetensors", {"format": "pt"})
    return copy


def anew(*names):
    return lambda stored: [stored[name].normal_(0, float(stored[name].std())) for name in names]


def nudged(stored):
    for tensor in stored.values():
        tensor.add_(0.02 * tensor.square().mean().sqrt() * torch.randn_like(tensor))


@pytest.fixture
def base(folder):
    save_weights(folder, tie_word_embeddings=False)
    return folder


def test_matrices_that_were_initialised_anew_are_named_in_every_form(base):
    report = check(copy_of(base, anew(UP, DOWN)), against=base)
    assert verdicts(report) == [("weights-damaged", "error")]
    assert states(report) == {UP: "unrelated", DOWN: "unrelated"}
    report.findings.clear()
    for form in (str(report), report.to_markdown(), report.to_html(), str(report.to_dict()["against"]["changes"])):
        assert (UP in form, DOWN in form, "none from" in form.lower()) == (True, True, False)


@pytest.mark.parametrize(
    ("change", "state", "is_error"),
    [
        (lambda stored: stored[UP].zero_(), "zero", True),
        (lambda stored: stored[UP][3].fill_(torch.inf), "not a number", True),
        (lambda stored: stored.pop(UP), "missing", True),
        (lambda stored: [stored.pop(name) for name in list(stored) if "up_proj" in name], "missing", True),
        (lambda stored: (nudged(stored), anew(UP)(stored)), "unrelated", True),
        (lambda stored: stored.update({UP: stored[UP].T.contiguous()}), "reshaped", True),
        (lambda stored: stored.update({UP: torch.zeros(0)}), "reshaped", True),
        (lambda stored: stored.update({UP: stored[UP].bfloat16()}), "rounded", False),
        (lambda stored: stored[UP][5, 7].add_(1e-3), "changed", False),
        (nudged, "changed", False),
    ],
)
def test_each_way_in_which_a_tensor_differs(change, state, is_error, base):
    report = check(copy_of(base, change), against=base)
    assert states(report)[UP] == state
    assert (("weights-damaged", "error") in verdicts(report)) == is_error


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("setting", "key", "is_harmful"),
    [
        ({"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}}, "rope_parameters.rope_theta", True),
        ({"hidden_act": "gelu"}, "hidden_act", True),
        ({"rms_norm_eps": 0.1}, "rms_norm_eps", True),
        ({"num_hidden_layers": 1}, "num_hidden_layers", True),
        ({"attention_dropout": 0.1}, "attention_dropout", False),
    ],
)
def test_a_setting_is_listed_and_fails_a_copy_that_it_changes(setting, key, is_harmful, base):
    for model, is_copy in ((copy_of(base), True), (copy_of(base, nudged, "tuned"), False)):
        config(**setting)(model)
        report = check(model, against=base)
        assert report.against.changes[0].what == key
        assert verdicts(report) == ([("config-changed", "error")] if is_harmful and is_copy else [])


def test_another_way_to_write_the_same_config_is_no_change(base):
    copy = copy_of(base)
    config(rope_parameters=..., rope_theta=10000, use_cache=False, transformers_version="4.40.0", saved_by="x")(copy)
    assert check(copy, against=base).against.is_unchanged


def test_a_pruned_copy_may_count_fewer_layers(base):
    copy = copy_of(base, lambda stored: [stored.pop(name) for name in list(stored) if ".layers.1." in name])
    config(num_hidden_layers=1)(copy)
    assert verdicts(check(copy, against=base)) == []


@pytest.mark.thorough
@pytest.mark.parametrize(
    "rename",
    [
        lambda name: f"_orig_mod.{name}",
        lambda name: f"base_model.model.{name}",
        lambda name: name.replace("q_proj", "q_proj.base_layer"),
        lambda name: name.replace("embed_tokens", "rows"),
        lambda name: f"model.{name}",
        lambda name: name.removeprefix("model."),
    ],
)
def test_other_names_are_an_error_where_transformers_initialises_anew(rename, base):
    copy = copy_of(base, lambda stored: stored.update({rename(name): stored.pop(name) for name in list(stored)}))
    _, loading = hf.AutoModelForCausalLM.from_pretrained(copy, output_loading_info=True)
    assert (("weights-damaged", "error") in verdicts(check(copy, against=base))) == bool(loading["missing_keys"])


@pytest.mark.thorough
def test_a_narrower_model_whose_config_says_so_is_not_damaged(base):
    def narrowed(stored):
        for name in (name for name in stored if ".mlp." in name):
            stored[name] = (stored[name][:, :40] if "down" in name else stored[name][:40]).contiguous()

    config(intermediate_size=40)(copy := copy_of(base, narrowed))
    assert hf.AutoModelForCausalLM.from_pretrained(copy)
    assert verdicts(check(copy, against=base)) == []


@pytest.mark.thorough
@pytest.mark.parametrize(("scale", "severity"), [(1, "error"), (2, "warning")])
def test_a_model_that_is_all_new_is_told_from_one_with_another_base(scale, severity, base):
    torch.manual_seed(5)
    fresh = hf.AutoModelForCausalLM.from_config(hf.AutoConfig.from_pretrained(base)).state_dict()
    copy = copy_of(base, lambda stored: stored.update({name: scale * each for name, each in fresh.items()}))
    assert dict(verdicts(check(copy, against=base)))["weights-damaged"] == severity


def test_a_head_that_is_no_longer_tied_must_be_stored(folder):
    save_weights(folder, tie_word_embeddings=True)
    lost = copy_of(folder)
    kept = copy_of(folder, lambda stored: stored.update({"lm_head.weight": stored[INPUT].clone()}), "kept")
    for model in (lost, kept):
        config(tie_word_embeddings=False)(model)
    assert [verdicts(check(model, against=folder)) for model in (lost, kept)] == [[("weights-damaged", "error")], []]


@pytest.mark.parametrize("name", ["model.norm.weight", "model.layers.0.input_layernorm.weight"])
@pytest.mark.parametrize("change", [dict.pop, lambda stored, name: stored[name].fill_(1)])
def test_a_norm_that_was_lost_or_reset_is_damage(name, change, base):
    tuned = copy_of(base, nudged, "tuned")
    report = check(copy_of(tuned, lambda stored: change(stored, name)), against=tuned)
    assert verdicts(report) == [("weights-damaged", "error")]


def test_a_copy_of_a_classifier_keeps_its_head_and_its_labels(folder):
    settings = {"vocab_size": END + 1, "id2label": dict(enumerate("abcdefghijklmnop"))}
    random_model("llama", hf.AutoModelForSequenceClassification, **settings).save_pretrained(folder)
    assert ("weights-damaged", "error") in verdicts(check(copy_of(folder, anew("score.weight")), against=folder))
    config(id2label=dict(enumerate("bacdefghijklmnop")))(swapped := copy_of(folder, name="swapped"))
    assert ("config-changed", "error") in verdicts(report := check(swapped, against=folder))
    assert all("id2label" in form for form in (str(report), report.to_markdown()))


@pytest.fixture
def lora(base):
    model = peft.get_peft_model(hf.AutoModelForCausalLM.from_pretrained(base), peft.LoraConfig(init_lora_weights=False))
    model.save_pretrained(lora := base.with_name("lora"))
    model.merge_and_unload().save_pretrained(copy_of(base, name="merged"))
    return lora


@pytest.mark.slow
def test_a_merge_that_changed_no_tensor_fails_without_a_run(base, lora):
    assert verdicts(check(copy_of(base), against=lora)) == [("merge-differs", "error")]
    assert verdicts(check(base.with_name("merged"), against=lora)) == []


@pytest.mark.thorough
@pytest.mark.parametrize("target", ["lm_head", "embed_tokens"])
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_a_lora_on_one_of_two_tied_tables_is_merged_into_that_one_alone(folder, target):
    save_weights(folder, tie_word_embeddings=True)
    settings = peft.LoraConfig(target_modules=[target], init_lora_weights=False)
    trained = peft.get_peft_model(hf.AutoModelForCausalLM.from_pretrained(folder), settings)
    trained.save_pretrained(lora := folder.with_name("lora"), save_embedding_layers=False)
    ids = torch.tensor([[7, 8, 9, 10]])
    expected = trained(ids).logits
    checkpoint = read_checkpoint(lora)
    right = merged(attached(hf.AutoModelForCausalLM.from_pretrained(folder), checkpoint.adapter), checkpoint.adapter)
    right.save_pretrained(untied := copy_of(folder, name="untied"))
    torch.testing.assert_close(hf.AutoModelForCausalLM.from_pretrained(untied)(ids).logits, expected, atol=1e-3, rtol=0)
    assert verdicts(check(untied, against=lora)) == []
    trained.get_base_model().get_submodule(target if target == "lm_head" else f"model.{target}").merge()
    tied = copy_of(folder, lambda stored: stored.update({INPUT: trained.get_input_embeddings().weight.data}))
    assert verdicts(check(tied, against=lora)) == [("merge-differs", "error")]


@pytest.mark.slow
def test_an_adapter_that_does_not_load_is_reported_under_run_too(lora):
    stored = load_file(path := lora / "adapter_model.safetensors")
    save_file({f"_orig_mod.{name}": each for name, each in stored.items()}, path)
    assert ("adapter-does-not-fit", "error") in verdicts(check(lora, run=True))


@pytest.mark.thorough
def test_a_merge_at_the_wrong_scale_is_named_without_a_run(base, lora):
    edit(lora / "adapter_config.json", use_rslora=True)
    findings = check(base.with_name("merged"), against=lora).findings
    assert [each.rule for each in findings if f"{8**-0.5:.2} times the scale" in each.message] == ["merge-differs"]


def test_rows_in_another_order_are_told_from_new_ones(base):
    copy = copy_of(base, lambda stored: stored.update({QUERY: stored[QUERY].roll(1, 0)}))
    assert "in another order" in check(copy, against=base).findings[0].message


@pytest.mark.slow
def test_an_adapter_keeps_its_tensors_and_its_scale(base, lora):
    copy, stored = shutil.copytree(lora, base.with_name("copy")), load_file(lora / "adapter_model.safetensors")
    assert verdicts(check(copy, against=lora)) == []
    edit(copy / "adapter_config.json", lora_alpha=64)
    assert verdicts(check(copy, against=lora)) == [("config-changed", "error")]
    for value, against in ((0, lora), (torch.nan, base)):
        save_file({name: each * value for name, each in stored.items()}, copy / "adapter_model.safetensors")
        assert verdicts(check(copy, against=against)) == [("weights-damaged", "error")]


def test_a_tensor_that_no_layer_loads_may_be_dropped(base):
    def with_spares(stored):
        for name in ("model.layers.0.self_attn.bias", "model.layers.2.mlp.up_proj.weight", f"mtp.{UP}"):
            stored[name] = stored[UP].clone()

    report = check(base, against=copy_of(base, with_spares))
    assert (verdicts(report), set(states(report).values())) == ([], {"missing"})


@pytest.mark.slow
def test_a_lost_expert_is_found_though_the_class_fuses_them(folder):
    random_model("mixtral", hf.AutoModelForCausalLM, vocab_size=END + 1).save_pretrained(folder)
    expert = next(name for name in load_file(folder / "model.safetensors") if "experts" in name)
    assert ("weights-damaged", "error") in verdicts(
        check(copy_of(folder, lambda each: each.pop(expert)), against=folder)
    )


@pytest.fixture(scope="module")
def stored_base(tmp_path_factory):
    folder = write_chat_model(tmp_path_factory.mktemp("base") / "model")
    return folder, save_weights(folder, tie_word_embeddings=True)


@pytest.mark.slow
@settings(max_examples=12)
@given(st.data())
def test_the_tensors_that_are_listed_are_those_that_differ(stored_base, data):
    folder, model = stored_base
    model = type(model).from_pretrained(folder)
    parameters, expected = dict(model.named_parameters()), {}
    for name in data.draw(st.sets(st.sampled_from(sorted(parameters)), max_size=4)):
        old = parameters[name].detach().clone()
        parameters[name].data.view(-1)[data.draw(st.integers(0, 31))] += data.draw(st.sampled_from([1e-3, -0.5]))
        expected[name] = float((parameters[name].detach() - old).norm() / old.norm())
    weights = check(model, against=folder).against.weights
    assert {each.name: each.distance for each in weights.tensors} == pytest.approx(expected, rel=1e-3)


def test_no_changes_is_said_only_of_weights_that_were_compared(base, tmp_path):
    resharded = write_chat_model(tmp_path / "resharded")
    save_weights(resharded, shard="50KB", tie_word_embeddings=False)
    assert "none from" in str(check(resharded, against=base))
    report = check(resharded, against=base, weights=False)
    assert report.ok
    for form in (str(report), report.to_markdown(), report.to_html()):
        assert ("Weights were not compared" in form, "none from" in form.lower(), "None." in form) == (
            True,
            False,
            False,
        )


@pytest.mark.slow
def test_pytorch_files_and_another_class_are_compared_too(base, tmp_path):
    pickled = copy_of(base, anew(UP))
    torch.save(load_file(pickled / "model.safetensors"), pickled / "pytorch_model.bin")
    remove("model.safetensors")(pickled)
    assert states(check(pickled, against=base)) == {UP: "unrelated"}

    hf.AutoModelForSequenceClassification.from_pretrained(base).save_pretrained(scorer := copy_of(base, name="scorer"))
    hf.AutoModel.from_pretrained(base).save_pretrained(backbone := copy_of(base, name="backbone"))
    report = check(scorer, against=base, run=True)
    assert states(report) == {"lm_head.weight": "missing", "score.weight": "new"}
    assert (report.ok, report.against.scores.distance) == (True, 0)
    assert states(check(backbone, against=base)) == {"lm_head.weight": "missing"}


def test_weights_on_one_side_only_are_no_pass(base, tmp_path):
    bare = write_chat_model(tmp_path / "bare")
    for model, against in ((base, bare), (bare, base)):
        report = check(model, against=against)
        assert verdicts(report) == [("release-not-compared", "error")]
        assert "Left unchecked: the weights" in " ".join(str(report).split())
    assert check(base, against=bare, ignore="release-not-compared").ok
    assert check(base, against=bare, weights=False).ok
    assert "the base has no weights" in check(base, against=bare, run=True).findings[0].message


def test_tensors_under_other_names_are_no_pass(base):
    def quantised(stored):
        for name in [name for name in stored if "proj" in name]:
            stored[name.replace("weight", "qweight")] = stored.pop(name).to(torch.int32)

    assert verdicts(check(copy_of(base, quantised), against=base)) == [("release-not-compared", "error")]


@pytest.mark.thorough
def test_a_hub_models_weights_are_fetched_only_to_be_compared(base, hub):
    hub.publish("owner/base", base)
    model = copy_of(base, anew(UP))
    assert check(model, against="owner/base", weights=False).ok
    assert fix(model, against="owner/base").report.ok
    assert "model.safetensors" not in hub.downloaded
    assert verdicts(check(write_chat_model(base.with_name("bare")), against="owner/base")) == [
        ("release-not-compared", "error")
    ]
    assert "model.safetensors" not in hub.downloaded
    hub.publish("owner/model", model)
    for each in ("owner/model", model):
        assert states(check(each, against="owner/base")) == {UP: "unrelated"}


@pytest.mark.parametrize("kind", [None, slow("Q8_0"), slow("Q4_0")])
def test_a_gguf_file_has_its_sources_weights(kind, folder, tmp_path, monkeypatch):
    model = save_weights(folder, vocab_size=END + 1, intermediate_size=64, hidden_size=128, tie_word_embeddings=False)
    add_tensor, chosen = gguf.GGUFWriter.add_tensor, kind and gguf.GGMLQuantizationType[kind]

    def add_quantised(writer, name, values):
        is_quantised = chosen and "blk" in name and values.ndim == 2
        add_tensor(writer, name, *([gguf.quantize(values, chosen), None, chosen] if is_quantised else [values]))

    monkeypatch.setattr(gguf.GGUFWriter, "add_tensor", add_quantised)
    saved, keys = Tokenizer.from_file(str(folder / "tokenizer.json")), {"tokenizer_pre": "gpt-2", "bos_token_id": BOS}
    keys |= {"eos_token_id": END, "chat_template": CHATML}
    report = check(write_gguf(tmp_path / "right.gguf", model, saved, **keys), against=folder)
    assert (report.ok, set(states(report).values())) == (True, {"rounded"})
    anew(QUERY)(model.state_dict())
    report = check(write_gguf(tmp_path / "wrong.gguf", model, saved, **keys), against=folder)
    assert states(report)["blk.1.attn_q.weight"] == "unrelated"
    assert ("weights-damaged", "error") in verdicts(report)


TEXTS = ["the user asks and the assistant answers", "12 apples, 34 pears"]


def trained(folder, texts, steps=30):
    """A model that has learned these texts by heart, so that it has something to lose."""
    model, tokenizer = (each.from_pretrained(folder) for each in (hf.AutoModelForCausalLM, hf.AutoTokenizer))
    rows = [torch.tensor([[*tokenizer.encode(text), tokenizer.eos_token_id]]) for text in texts]
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(steps):
        sum(model(ids, labels=ids).loss for ids in rows).backward()
        optimizer.step()
        optimizer.zero_grad()
    save_file(model.state_dict(), folder / "model.safetensors", {"format": "pt"})
    return sum(model(ids, labels=ids).loss.item() * ids[0, 1:].numel() for ids in rows) / sum(
        ids[0, 1:].numel() for ids in rows
    )


@pytest.mark.thorough
def test_a_copy_with_a_lost_setting_has_a_higher_loss(base):
    expected, rows = trained(base, TEXTS), [{"text": text} for text in TEXTS]
    config(hidden_act="sigmoid")(copy := copy_of(base))
    report = check(copy, rows, run=True, against=base)
    assert ("worse-than-base", "error") in verdicts(report)
    assert report.to_dict()["against"]["scores"]["base_loss"] == pytest.approx(expected, abs=1e-4)
    assert f"the base's {expected:.2f}" in report.to_markdown()


@pytest.mark.slow
def test_a_fine_tune_and_a_cast_are_not_worse(base):
    trained(base, TEXTS)
    cast = copy_of(base, lambda stored: stored.update({name: each.bfloat16() for name, each in stored.items()}))
    trained(tuned := copy_of(base, name="tuned"), ["then the system thinks"])
    for model, rows in ((cast, TEXTS), (cast, None), (tuned, ["then the system thinks"]), (tuned, None)):
        report = check(model, rows and [{"text": text} for text in rows], run=True, against=base)
        assert report.against.scores.loss > 0
        assert not {"worse-than-base", "weights-damaged"} & {
            rule for rule, severity in verdicts(report) if severity == "error"
        }


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "auto_class", "objective", "setting"),
    [
        (T5, hf.AutoModelForSeq2SeqLM, "answer", {"dense_act_fn": "sigmoid"}),
        ("distilbert/distilbert-base-uncased", hf.AutoModelForMaskedLM, "masked token", {"activation": "tanh"}),
        ("distilbert/distilbert-base-uncased", hf.AutoModel, "hidden states", {"activation": "tanh"}),
    ],
)
def test_a_published_model_passes_when_cast_and_fails_with_a_wrong_setting(
    name, auto_class, objective, setting, tmp_path
):
    for part in (auto_class.from_pretrained(name).to(torch.bfloat16), hf.AutoTokenizer.from_pretrained(name)):
        part.save_pretrained(tmp_path)
    rows = [{"prompt": prompt, "completion": answer} for prompt, answer in REPLIES[:3]]
    report = check(tmp_path, rows, run=True, against=name)
    assert (report.ok, report.against.scores.objective) == (True, objective)
    edit(tmp_path / "config.json", **setting)
    assert ("worse-than-base", "error") in verdicts(check(tmp_path, rows, run=True, against=name))


@pytest.mark.slow
def test_a_published_chat_model_is_no_worse_than_its_base():
    report = check(SMOL, run=True, against=SMOL_BASE)
    assert verdicts(report) == [("loaders-disagree", "warning")]
    assert set(states(report).values()) == {"changed"}


def adapter_without_weights(folder, template_text):
    (lora := folder.with_name("lora")).mkdir(exist_ok=True)
    edit(lora / "adapter_config.json", peft_type="LORA", base_model_name_or_path=str(folder))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(folder / name, lora)
    (lora / "chat_template.jinja").write_text(template_text, "utf-8")
    return lora


def in_last_call_only(text):
    """The template, with a mark after a chat that ends in a call."""
    return text + "{% if messages[-1].tool_calls is defined %}!{% endif %}"


@pytest.mark.thorough
@pytest.mark.parametrize("names", [["qwen3_5_think"], slow(TEMPLATES[1::12])], ids=["one", "many"])
def test_a_changed_call_format_fails_a_merge_under_real_templates(names, tmp_path):
    for name in (name for name in names if name in TEMPLATES or pytest.fail(name)):
        (folder := tmp_path / name / "merged").mkdir(parents=True)
        write_model(folder, text_of(name), None)
        if not read_checkpoint(folder).chat.call:
            continue
        report = check(folder, against=adapter_without_weights(folder, text_of(name) + "{# same #}"), weights=False)
        assert "template-lost" not in dict(verdicts(report)), name
        (folder / "chat_template.jinja").write_text(in_last_call_only(text_of(name)), "utf-8")
        report = check(folder, against=folder.with_name("lora"), weights=False)
        assert ("template-lost", "error") in verdicts(report), name


CALLS = "{% for c in m.tool_calls or [] %}{{ c.function.name }} ARGUMENTS{% endfor %}"
AS_PAIRS = "{% for key, value in c.function.arguments.items() %}{{ key }}={{ value }};{% endfor %}"


def with_calls(arguments):
    return template(CHATML.replace("{{ m.content }}", "{{ m.content }}" + CALLS.replace("ARGUMENTS", arguments)))


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("old", "new"),
    [
        (AS_PAIRS, AS_PAIRS.replace("}}=", "}}:")),
        (AS_PAIRS, AS_PAIRS.replace("{{ value }}", "{{ value if value is string else value | tojson }}")),
        ("{{ c.function.arguments | tojson }}", "{{ c.function.arguments }}"),
    ],
)
def test_a_changed_call_format_is_an_error_in_a_copy_and_a_warning_after_training(old, new, base):
    with_calls(old)(base)
    with_calls(new)(copy := copy_of(base))
    with_calls(new)(tuned := copy_of(base, nudged, "tuned"))
    assert ("template-lost", "error") in verdicts(report := check(copy, against=base))
    assert "rendered_tool_chat" in [each.what for each in report.against.changes]
    assert ("template-lost", "warning") in verdicts(check(tuned, against=base))


@pytest.mark.slow
@pytest.mark.parametrize(("change", "fixed"), [(lambda stored: None, ["template-lost"]), (nudged, [])])
def test_fix_restores_a_replaced_template_in_a_copy_and_not_after_training(change, fixed, base, tmp_path):
    template(CHATML.replace("<|im_start|>", "<|im_start|>Role: "))(copy := copy_of(base, change))
    repair = fix(copy, tmp_path / "out", against=base, unsafe=True)
    assert ([each.finding.rule for each in repair.fixed], repair.report.ok) == (fixed, True)


def test_a_copy_cannot_have_learned_a_new_bos(base):
    adds_bos()(copy := copy_of(base))
    assert ("frame-changed", "error") in verdicts(check(copy, against=base))


def test_a_lost_role_that_the_template_writes(folder):
    template("{{ bos_token }}" + CHATML)(folder)
    tokenizer_config(bos_token=...)(copy := shutil.copytree(folder, folder.with_name("copy")))
    assert ("template-lost", "error") in verdicts(check(copy, against=folder))


def test_a_base_whose_template_renders_nothing_is_no_pass(folder):
    copy = shutil.copytree(folder, folder.with_name("copy"))
    template("{{ raise_exception('no') }}")(folder)
    assert verdicts(check(copy, against=folder)) == [("release-not-compared", "error")]


def test_an_adapter_without_weights_is_no_pass(base):
    lora = adapter_without_weights(base, CHATML)
    for report in (check(lora), check(base, against=lora), check(base, against=lora, run=True)):
        assert (verdicts(report), report.complete) == ([("incomplete-check", "error")], False)
    assert check(lora, weights=False).ok


def test_data_of_which_no_row_was_scanned_is_no_pass(folder):
    template(...)(folder)
    report = check(folder, [{"messages": chat("Hi", "Hello")}], ignore="bad-record")
    assert [(each.rule, each.unchecked) for each in report.findings] == [("incomplete-check", "the data")]
    for rows in ([], iter(())):
        with pytest.raises(PadwiseError):
            check(folder, rows)


def test_a_tokenizer_that_no_rule_can_look_into_is_no_pass(tmp_path):
    hf.ByT5Tokenizer().save_pretrained(tmp_path)
    assert verdicts(check(tmp_path)) == [("incomplete-check", "error")]
    assert check(tmp_path, ignore="incomplete-check").ok


@pytest.mark.parametrize("auto_class", [hf.AutoModelForCausalLM, slow(hf.AutoModelForSequenceClassification)])
def test_an_output_that_is_no_number_verifies_nothing(auto_class, base, tmp_path):
    auto_class.from_pretrained(base).save_pretrained(base)
    add_tokens(base, None, "<|new|>", output=tmp_path / "sound", verify=True)
    broken = copy_of(base, lambda stored: stored[UP].fill_(torch.nan))
    with pytest.raises(PadwiseError, match="cannot be verified"):
        add_tokens(broken, None, "<|new|>", output=tmp_path / "out", verify=True)
    assert not (tmp_path / "out").exists()
