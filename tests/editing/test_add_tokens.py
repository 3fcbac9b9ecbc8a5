import json
import tracemalloc

import peft
import pytest
import torch
from hub_models import BERT, GPT2, MISTRAL, QWEN, SMOL, reference
from safetensors.torch import load_file, save_file
from tiny import END, EOS, contents, edit, ours, random_model, save_weights
from transformers import (
    AutoModelForCausalLM,
    AutoModelForMaskedLM,
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    BertConfig,
    BertForMaskedLM,
)

from padwise import PadwiseError, PadwiseWarning, add_tokens, check
from padwise.checkpoint.lora_setting import lora_setting
from padwise.checkpoint.reading import read_checkpoint

FLAN = "google/flan-t5-small"
NEW = ["<|tool|>", "<|/tool|>", "[SPEAKER]"]
TEXT = "translate English to German: The house is wonderful."


def load(name, auto=AutoModelForCausalLM):
    return auto.from_pretrained(name, dtype=torch.float32), AutoTokenizer.from_pretrained(name)


def predictions(model, tokenizer):
    inputs = tokenizer(TEXT, return_tensors="pt")
    labels = {"labels": inputs["input_ids"]} if model.config.is_encoder_decoder else {}
    return model(**inputs, **labels).logits[0].detach().double().log_softmax(-1)


def tables(model):
    return [part.weight.detach() for part in (model.get_input_embeddings(), model.get_output_embeddings())]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "auto"),
    [
        (GPT2, AutoModelForCausalLM),
        (SMOL, AutoModelForCausalLM),
        (BERT, AutoModelForMaskedLM),
        (FLAN, AutoModelForSeq2SeqLM),
    ],
)
def test_real_models_predict_as_before(name, auto, tmp_path):
    model, tokenizer = load(name, auto)
    count, expected, old = len(tokenizer), predictions(model, tokenizer), [each.clone() for each in tables(model)]
    was_tied = torch.equal(*old)
    on_disk = add_tokens(name, None, NEW, output=tmp_path / "disk")
    assert add_tokens(model, tokenizer, NEW).ids == on_disk.ids == dict(zip(NEW, range(count, count + 3), strict=True))
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "memory")

    def assert_sound(model, tokenizer):
        assert set(on_disk.ids.values()) < set(ids := tokenizer.encode("a".join(NEW)))
        assert "tool" not in tokenizer.decode(ids, skip_special_tokens=True)
        for before, after in zip(old, tables(model), strict=True):
            assert torch.equal(after[:count], before[:count])
            assert len(after) == max(len(before), count + 3) == model.config.vocab_size
            assert len(after[count : count + 3].unique(dim=0)) == 3
        assert (tables(model)[0].data_ptr() == tables(model)[1].data_ptr()) == was_tied
        found = predictions(model, tokenizer)[:, :count]
        assert (expected[:, :count].exp() * (expected[:, :count] - found)).sum(1).mean() < 1e-4
        if name == FLAN:
            output = model.generate(**tokenizer(TEXT, return_tensors="pt"), max_new_tokens=12)
            assert tokenizer.decode(output[0], skip_special_tokens=True) == "Das Haus ist schön."

    assert_sound(model, tokenizer)
    for folder in ("disk", "memory"):
        assert_sound(*load(tmp_path / folder, auto))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_only_the_shards_concerned_are_rewritten(dtype, folder, tmp_path):
    model = save_weights(folder, dtype, "12KB", vocab_size=306, tie_word_embeddings=False)
    added = add_tokens(folder, None, NEW, role=["eos", "pad"], output=tmp_path / "out", verify=True)
    assert (added.rows_before, added.rows, 0 < added.kl_divergence < 0.01) == (306, 308, True)
    before, after = contents(folder), contents(tmp_path / "out")
    index = json.loads(after["model.safetensors.index.json"])
    shards = {index["weight_map"][name] for name in ("model.embed_tokens.weight", "lm_head.weight")}
    assert {name for name in after if name.endswith(".safetensors") and after[name] != before[name]} == shards

    grown, tokenizer = (
        AutoModelForCausalLM.from_pretrained(tmp_path / "out"),
        AutoTokenizer.from_pretrained(tmp_path / "out"),
    )
    assert index["metadata"]["total_size"] == sum(weight.nbytes for weight in grown.parameters())
    assert all(torch.equal(grown.state_dict()[name][:305], weight[:305]) for name, weight in model.state_dict().items())
    assert (tokenizer.eos_token_id, tokenizer.pad_token_id, grown.config.pad_token_id) == (305, 306, 306)
    assert grown.generation_config.eos_token_id == [EOS, END, 305]
    assert check(tmp_path / "out").findings == []


@pytest.mark.thorough
def test_memory_does_not_grow_with_the_model(folder, tmp_path):
    save_weights(folder, vocab_size=305)
    weights = load_file(folder / "model.safetensors") | {"model.layers.0.big": torch.zeros(2**25)}
    save_file(weights, folder / "big.safetensors")
    (folder / "big.safetensors").replace(folder / "model.safetensors")
    check(folder)  # for its imports
    tracemalloc.start()
    add_tokens(folder, None, NEW, output=tmp_path / "out")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < weights["model.layers.0.big"].nbytes / 8


@pytest.mark.parametrize("is_tied", [True, False])
def test_roles_in_memory_and_the_peft_setting_trains_the_rows(is_tied, folder):
    save_weights(folder, vocab_size=305, tie_word_embeddings=is_tied)
    model, tokenizer = load(folder)
    added = add_tokens(model, tokenizer, NEW[:2], role=["eos", "pad"])
    assert (tokenizer.pad_token_id, model.config.pad_token_id, model.generation_config.eos_token_id) == (
        306,
        306,
        [EOS, END, 305],
    )
    before = [each.clone() for each in tables(model)]
    tuned = peft.get_peft_model(model, peft.LoraConfig(trainable_token_indices=added.trainable_token_indices))
    ids = torch.tensor([[5, 305, 6, 305]])
    tuned(ids, labels=ids).loss.backward()
    torch.optim.SGD(tuned.parameters(), lr=1).step()
    for old, new in zip(before, tables(tuned.merge_and_unload()), strict=True):
        assert (torch.equal(old[:305], new[:305]), torch.equal(old[305], new[305])) == (True, False)


def test_a_bias_stored_as_one_row(folder, tmp_path):
    sizes = {"decoder_attention_heads": 4, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
    model = random_model("bart", AutoModelForSeq2SeqLM, vocab_size=305, **sizes)
    model.save_pretrained(folder)
    add_tokens(folder, None, NEW, output=tmp_path / "out")
    add_tokens(model, AutoTokenizer.from_pretrained(folder), NEW)
    ids, saved = torch.tensor([[307, 5]]), AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "out")
    assert torch.allclose(model(ids, labels=ids).loss, saved(ids, labels=ids).loss)


@pytest.mark.thorough
@pytest.mark.parametrize("model_type", ["gpt_neox", "biogpt"])
def test_other_names_for_the_head(model_type, folder, tmp_path):
    random_model(model_type, AutoModelForCausalLM, vocab_size=305, tie_word_embeddings=False).save_pretrained(folder)
    indices = add_tokens(folder, None, NEW, output=tmp_path / "out").trainable_token_indices
    config = peft.LoraConfig(target_modules="all-linear", trainable_token_indices=indices)
    tuned = peft.get_peft_model(load(tmp_path / "out")[0], config)
    assert sum("trainable_tokens_delta" in name for name, _ in tuned.named_parameters()) == 2


def test_what_changes_ordinary_use_warns_and_pickles_are_refused(folder, tmp_path):
    torch.save(save_weights(folder).state_dict(), folder / "pytorch_model.bin")
    edit(
        folder / "tokenizer_config.json", chat_template="{% for m in messages %}{{ m.content + eos_token }}{% endfor %}"
    )
    with pytest.warns(PadwiseWarning) as warned:
        add_tokens(folder, None, "END", role="eos", output=tmp_path / "out")
    causes = ("inside ordinary words", "every chat changes", "pytorch_model.bin: copied without")
    assert [cause in str(each.message) for cause, each in zip(causes, ours(warned), strict=True)] == [True] * 3
    (folder / "model.safetensors").unlink()
    with pytest.raises(PadwiseError, match="no safetensors"):
        add_tokens(folder, None, NEW, output=tmp_path / "other")


def test_like_starts_the_input_row_and_warns_of_a_tied_head(folder):
    save_weights(folder, tie_word_embeddings=False)
    model, tokenizer = load(folder)
    add_tokens(model, tokenizer, NEW[0], like=" the user")
    inputs, head = tables(model)
    assert torch.cosine_similarity(inputs[305], inputs[tokenizer.encode(" the user")].mean(0), 0) > 0.99
    assert (head[305] - head[:305].mean(0)).norm() < 0.1 * head[0].norm()
    save_weights(folder, tie_word_embeddings=True)
    with pytest.warns(PadwiseWarning, match="tied"):
        add_tokens(*load(folder), NEW[0], like="the")


def test_reinit_restarts_only_untrained_rows(folder, tmp_path):
    model = save_weights(folder)
    model.get_input_embeddings().weight.data[END] = 0
    model.save_pretrained(folder)
    assert add_tokens(folder, None, [], reinit=True, output=tmp_path / "out").ids == {"<|im_end|>": END}
    changed = (tables(load(tmp_path / "out")[0])[0] != tables(model)[0]).any(1)
    assert changed.nonzero().tolist() == [[END]]
    assert torch.equal(tables(load(tmp_path / "out")[0])[1], tables(model)[1])
    with pytest.raises(PadwiseError, match="looks trained"):
        add_tokens(folder, None, "<s>", reinit=True, output=tmp_path / "other")


@pytest.mark.thorough
@pytest.mark.parametrize("name", [QWEN, f"{MISTRAL}/tokenizer.json", "sentencepiece/mistral-v1.model"])
@pytest.mark.filterwarnings("ignore:.*spare rows")
def test_tokenizers_without_weights(name, shared, tmp_path):
    added = add_tokens(shared / "models" / name, None, NEW, role="pad", output=tmp_path / "out")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "out")
    assert tokenizer.encode("".join(NEW), add_special_tokens=False) == list(added.ids.values())
    assert tokenizer.pad_token == NEW[0]
    assert name != QWEN or tokenizer(TEXT) == reference(str(shared / "models" / name))(TEXT)


def test_a_role_token_that_no_file_has_can_be_added(folder, tmp_path):
    save_weights(folder, vocab_size=305, pad_token_id=None)
    edit(folder / "tokenizer_config.json", pad_token="[PAD]")
    assert add_tokens(folder, None, ["<a>", "[PAD]"], output=tmp_path / "out").ids == {"<a>": 306, "[PAD]": 305}
    assert check(tmp_path / "out").findings == []


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("tokens", "options", "cause"),
    [
        (["<a>", "<s>"], {}, "exists, with the id 301"),
        (["<a>", ""], {}, "empty"),
        (["<a>", "<a>"], {}, "twice"),
        ([], {}, "No token"),
        (["<a>"], {"role": "start"}, "A role is"),
        (["<a>"], {"role": ["pad", "eos"]}, "pair with"),
        (["<a>"], {"like": ""}, "gives no token"),
        (["<a>"], {}, "quantised"),
    ],
)
def test_on_failure_nothing_changes(tokens, options, cause, folder, tmp_path):
    save_weights(folder, vocab_size=305)
    model, tokenizer = load(folder)
    if cause == "quantised":
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.to(torch.int8), requires_grad=False)
        model.save_pretrained(folder)
    with pytest.raises(PadwiseError, match=cause):
        add_tokens(model, tokenizer, tokens, **options)
    with pytest.raises(PadwiseError, match=cause):
        add_tokens(folder, None, tokens, **options, output=tmp_path / "out")
    assert (len(tokenizer), len(tables(model)[0]), [path.name for path in tmp_path.iterdir()]) == (305, 305, ["model"])


@pytest.mark.thorough
def test_the_command_needs_no_torch(padwise, folder):
    save_weights(folder, torch.bfloat16, tie_word_embeddings=True)
    status, out, _ = padwise("add-tokens", folder, *NEW, "-o", "out", "--role", "eos")
    assert (status, 'modules_to_save=["embed_tokens", "lm_head"]' in out, "320, as before" in out) == (0, True, True)
    assert padwise("add-tokens", folder, *NEW, "-o", "out")[0] == 2


@pytest.mark.thorough
def test_the_lora_setting_keeps_the_bias_of_a_tied_head(folder):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model, ids = BertForMaskedLM(BertConfig(vocab_size=305, **sizes)).eval(), torch.tensor([[5, 305, 7]])
    torch.nn.init.normal_(model.cls.predictions.bias)
    added = add_tokens(model, AutoTokenizer.from_pretrained(folder), "<|new|>")
    expected = model(ids).logits
    wrapped = peft.get_peft_model(model, eval(f"peft.LoraConfig(target_modules=['query'], {added.lora_setting})"))
    assert torch.allclose(wrapped(input_ids=ids).logits, expected, atol=1e-5)
    assert any(weight.requires_grad for name, weight in wrapped.named_parameters() if "word_embeddings" in name)


def test_a_masked_models_config_alone_shows_that_its_head_has_a_bias(tmp_path):
    BertConfig(architectures=["BertForMaskedLM"]).save_pretrained(tmp_path)
    assert lora_setting(read_checkpoint(tmp_path), [7]) == "trainable_token_indices=[7]"
