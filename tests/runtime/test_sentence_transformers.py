"""Folders that the installed sentence-transformers saves, against what it makes of them."""

import json
import pickle
import shutil

import numpy as np
import pytest
import torch
from hub_models import BERT, reference
from safetensors.torch import load_file, save_file
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.cross_encoder.modules import LogitScore
from sentence_transformers.sentence_transformer import modules
from tiny import CHATML, END, chat, edit, random_model, save_weights, slow, write_chat_model
from tokenizers import processors
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer, BertTokenizer

from padwise import Classifier, Embedder, ModelError, PadwiseError
from padwise.records.record import Text

pytestmark = pytest.mark.filterwarnings("ignore::padwise.PadwiseWarning")

TEXTS = ["The user asks, and then the system thinks of 12 apples and 34 pears.", "Yes", "", " ΟΔΟΣ b "]
PAIRS = [(TEXTS[0], "a b"), ("a b c", TEXTS[0]), (TEXTS[0], TEXTS[0] + " a"), ("a", "")]
TEXT_SETTINGS, MODEL_SETTINGS = "sentence_bert_config.json", "config_sentence_transformers.json"
PARTS = CHATML.replace("m.content", "m.content[0].text") + "{{ mood }}{{ task }}"


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    """A cased BERT that spells each word, with a head of three labels."""
    folder, letters = tmp_path_factory.mktemp("bert"), "abcdefghijklmnopqrstuvwxyzTY1234,.:οδσς"
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{each}" for each in letters)]
    BertTokenizer({token: index for index, token in enumerate(tokens)}, do_lower_case=False).save_pretrained(folder)
    settings = {"pad_token_id": 0, "max_position_embeddings": 160, "num_labels": 3}
    random_model("bert", AutoModelForSequenceClassification, **settings).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """Its tokenizer puts a BOS before a text, which its template does not."""
    folder = write_chat_model(tmp_path_factory.mktemp("llama") / "model")
    save_weights(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    frame = processors.TemplateProcessing("<s> $A", "<s> $A $B", [("<s>", tokenizer.bos_token_id)])
    tokenizer.backend_tokenizer.post_processor = frame
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.fixture
def save(tmp_path):
    def saved(model, text_settings=None, **tokenizer_settings):
        model.save(str(tmp_path), create_model_card=False)
        edit(tmp_path / TEXT_SETTINGS, **text_settings or {})
        edit(tmp_path / "tokenizer_config.json", **tokenizer_settings)
        return tmp_path

    return saved


def mean_pooled(folder, **options):
    return SentenceTransformer(modules=[modules.Transformer(folder), modules.Pooling(32)], **options)


def assert_embeds_alike(folder, inputs=TEXTS, calls=({},)):
    ours, theirs = Embedder(folder, tuned=False), SentenceTransformer(str(folder))
    for options in calls:
        np.testing.assert_allclose(ours.embed(inputs, **options), theirs.encode(inputs, **options), atol=1e-4)
    return ours, theirs


def assert_scores_alike(folder, calls=({},)):
    ours, theirs = Classifier(folder, tuned=False), CrossEncoder(str(folder))
    for options in calls:
        found = [each.scores for each in ours.classify(PAIRS, **options)]
        np.testing.assert_allclose(found, theirs.predict(PAIRS, **options).reshape(len(PAIRS), -1), atol=1e-4)
    return ours


def test_every_module_after_the_model(bert, save):
    layers = [
        modules.Transformer(bert, config_kwargs={"output_hidden_states": True}),
        modules.WeightedLayerPooling(32, 2, 1, torch.nn.Parameter(torch.tensor([1.0, 3.0]))),
        modules.Dense(32, 32, module_input_name="token_embeddings", use_residual=True),
        modules.Normalize("token_embeddings"),
        modules.Pooling(32, modules.Pooling.POOLING_MODES, include_prompt=False),
        modules.Dense(192, 16, bias=False, activation_function=torch.nn.PReLU(init=0.6), use_residual=True),
        modules.Dropout(),
        modules.LayerNorm(16),
        modules.Normalize(),
    ]
    prompts = {"query": "ask: ", "document": None}
    folder = save(SentenceTransformer(modules=layers, prompts=prompts, default_prompt_name="query", truncate_dim=9))
    _, theirs = assert_embeds_alike(folder, calls=[{}, {"prompt_name": "document"}, {"prompt": "a"}])
    expected = theirs.encode(TEXTS, normalize_embeddings=True)
    np.testing.assert_allclose(Embedder(folder, normalize=True, tuned=False).embed(TEXTS), expected, atol=1e-4)


def reading(output, feature):
    call = {"text": {"method": "forward", "method_output_name": output}}
    return {"modality_config": call, "module_output_name": feature}


def test_the_models_own_pooler(bert, save):
    folder = save(
        SentenceTransformer(modules=[modules.Transformer(bert, **reading("pooler_output", "sentence_embedding"))])
    )
    assert_embeds_alike(folder)
    weights = load_file(folder / "model.safetensors")
    save_file({name: each.clone() for name, each in weights.items() if "pooler" not in name}, folder / "other")
    (folder / "other").replace(folder / "model.safetensors")
    with pytest.raises(ModelError, match="no weights for pooler"):
        Embedder(folder)


@pytest.mark.parametrize(
    ("settings", "tokenizer"),
    [
        ({"do_lower_case": True, **reading(["hidden_states", -2], "token_embeddings")}, {"model_max_length": 12}),
        ({"processing_kwargs": {"text": {"max_length": 12}}, "max_seq_length": 30}, {"truncation_side": "left"}),
        slow({"tokenizer_args": {"model_max_length": 13, "truncation_side": "left"}, "max_seq_length": 30}, {}),
        slow({"processing_kwargs": {"text": {"max_length": 12}, "common": {"max_length": 20}}}, {}),
        slow({"processing_kwargs": {"text": {"truncation": False}}, "max_seq_length": 12}, {}),
    ],
)
def test_the_length_and_the_side_of_a_cut(bert, save, settings, tokenizer):
    assert_embeds_alike(save(mean_pooled(bert), settings, **tokenizer), [*TEXTS, TEXTS[0][::-1]])


@pytest.mark.parametrize(
    ("template", "options", "side"),
    [
        (CHATML, {}, "right"),
        (PARTS, {"add_generation_prompt": True, "mood": "calm"}, "left"),
        slow(CHATML, {"restore_suffix": False, "max_length": 30}, "right"),
    ],
    ids=["flat", "parts", "no-ending"],
)
def test_texts_go_through_the_chat_template(llama, save, template, options, side):
    first = modules.Transformer(
        llama,
        max_seq_length=24,
        query_length=20,
        processor_kwargs={"chat_template": template},
        processing_kwargs={"chat_template": options},
    )
    pooling = modules.Pooling(32, ("mean", "lasttoken"), include_prompt=False)
    model = SentenceTransformer(modules=[first, pooling], prompts={"query": "ask"})
    ours, theirs = assert_embeds_alike(save(model, truncation_side=side), calls=[{}, {"prompt_name": "query"}])
    np.testing.assert_allclose(ours.embed(TEXTS, task="query"), theirs.encode_query(TEXTS), atol=1e-4)
    np.testing.assert_allclose(ours.embed(PAIRS), theirs.encode(PAIRS), atol=1e-4)
    if template == CHATML:
        np.testing.assert_allclose(ours.embed([chat("a", "b")]), theirs.encode([chat("a", "b")]), atol=1e-4)


def test_only_the_template_writes_control_tokens(llama, save):
    folder = save(mean_pooled(llama))
    (folder / "chat_template.jinja").write_text("{% for m in messages %}{{ m.content }}{% endfor %}<|im_end|>")
    encoder = pickle.loads(pickle.dumps(Embedder(folder, tuned=False).encoder))
    plans = [encoder.plan(Text("<|im_end|>")), encoder.plan(Text("<|im_", "end|>"))]
    assert [tokens.ids.count(END) for (tokens,) in encoder.tokenize(plans)] == [1, 1]


def test_an_older_folder_uses_no_template(llama, save):
    folder = save(mean_pooled(llama))
    (folder / TEXT_SETTINGS).unlink()
    edit(folder / "sentence_roberta_config.json", max_seq_length=9)
    assert_embeds_alike(folder)


@pytest.mark.parametrize(
    ("activation", "cut"),
    [(None, {"truncation": True}), slow(torch.nn.Tanh(), {"truncation": "only_second", "max_length": 70})],
)
def test_a_rerankers_prompt_activation_and_cut(bert, save, activation, cut):
    model = CrossEncoder(bert, activation_fn=activation, prompts={"a": "ask: "}, default_prompt_name="a", max_length=21)
    folder = save(model, {"processing_kwargs": {"text": cut}}, truncation_side="left")
    ours = assert_scores_alike(folder, calls=[{}, {"prompt": ""}])
    assert ("only_second cut" in (ours.run([(TEXTS[0] * 2, "a")])[0].error or "")) == bool(activation)


def test_a_reranker_with_a_head_of_modules(bert, save):
    head = modules.Dense(32, 1, activation_function=None, module_output_name="scores")
    assert_scores_alike(save(CrossEncoder(modules=[modules.Transformer(bert), modules.Pooling(32, "cls"), head])))


def test_a_language_model_as_a_reranker(llama, save):
    first = modules.Transformer(llama, transformer_task="text-generation", max_seq_length=40)
    folder = save(CrossEncoder(modules=[first, LogitScore(7, 9)], prompts={"a": "Judge."}, default_prompt_name="a"))
    assert assert_scores_alike(folder).fallback is None
    (folder / "chat_template.jinja").write_text(
        "{% for m in messages if m.role != 'query' %}{{ m.content }}{% endfor %}"
    )
    assert "leaves out the text of the role 'query'" in Classifier(folder, tuned=False).run(PAIRS)[0].error


@pytest.mark.slow
def test_a_published_reranker_saved_again(save):
    assert_scores_alike(save(CrossEncoder("cross-encoder/ms-marco-MiniLM-L6-v2")))


@pytest.fixture(scope="module")
def embedder(bert, tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("embedder"), mean_pooled(bert)
    model.append(modules.Dense(32, 8))
    model.save(str(folder), create_model_card=False, safe_serialization=False)
    return folder


def test_a_dense_layer_in_a_pickle(embedder):
    assert (embedder / "2_Dense/pytorch_model.bin").exists()
    assert_embeds_alike(embedder)


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        (TEXT_SETTINGS, {"novelty": 1}, "the setting 'novelty' in sentence_bert_config.json"),
        (TEXT_SETTINGS, {"transformer_task": "fill-mask"}, "transformer_task 'fill-mask'"),
        (TEXT_SETTINGS, {"config_kwargs": {"num_hidden_layers": 1}}, "'num_hidden_layers' in config_kwargs"),
        (TEXT_SETTINGS, {"processing_kwargs": {"text": {"add_special_tokens": False}}}, "'add_special_tokens'"),
        (TEXT_SETTINGS, {"modality_config": {"text": {"method": "get_text_features"}}}, "'get_text_features'"),
        (TEXT_SETTINGS, {"modality_config": ["text"]}, "malformed"),
        (TEXT_SETTINGS, {"max_seq_length": "long"}, "the length 'long'"),
        (TEXT_SETTINGS, reading("nothing", "token_embeddings"), "gives no nothing"),
        (MODEL_SETTINGS, {"model_type": "SparseEncoder"}, "model_type 'SparseEncoder'"),
        (MODEL_SETTINGS, {"default_prompt_name": "lost"}, "no prompt 'lost'"),
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "the pooling 'median'"),
        ("1_Pooling/config.json", {"pooling_mode": ["cls", "max"]}, "its Dense module fails"),
        ("2_Dense/config.json", {"activation_function": "own.Tanh"}, "the activation 'own.Tanh'"),
        ("2_Dense/config.json", {"module_input_name": "other"}, "nothing before its Dense module gives other"),
    ],
)
def test_a_setting_that_would_be_ignored_is_refused(embedder, tmp_path, file, change, message):
    folder = shutil.copytree(embedder, tmp_path / "copy")
    edit(folder / file, **change)
    with pytest.raises(PadwiseError, match=message):
        Embedder(folder)


@pytest.mark.parametrize(("index", "name"), [(0, "custom_st.Transformer"), (2, "sentence_transformers.models.Router")])
def test_another_module_is_refused(embedder, tmp_path, index, name):
    folder = shutil.copytree(embedder, tmp_path / "copy")
    listed = json.loads((folder / "modules.json").read_text())
    listed[index]["type"] = name
    (folder / "modules.json").write_text(json.dumps(listed))
    with pytest.raises(ModelError, match=f"does not implement its module {name}"):
        Embedder(folder)


def test_a_router_of_models_is_refused(bert, tmp_path):
    router = modules.Router.for_query_document([modules.Transformer(bert)], [modules.Transformer(bert)])
    SentenceTransformer(modules=[router, modules.Pooling(32)]).save(str(tmp_path), create_model_card=False)
    with pytest.raises(ModelError, match="as a Router has"):
        Embedder(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["t5", "bart"])
def test_encoder_decoders(model_type, tmp_path_factory, save):
    base = tmp_path_factory.mktemp("base")
    sizes = {"decoder_layers": 1, "decoder_attention_heads": 4, "vocab_size": 30522}
    for part in (random_model(model_type, AutoModel, **sizes), reference(BERT)):
        part.save_pretrained(base)
    folder = save(mean_pooled(str(base)), model_input_names=["input_ids", "attention_mask"])
    if model_type == "t5":
        assert_embeds_alike(folder)
    else:
        with pytest.raises(ModelError, match="an encoder-decoder's decoder"):
            Embedder(folder)


@pytest.mark.slow
def test_a_loaded_model_is_run_with_the_modules_that_it_has_now(bert):
    model = SentenceTransformer(bert, device="cpu")  # with a mean pooling that no file states
    embedder = Embedder(model, tuned=False)
    changes = (
        lambda: None,
        lambda: model.append(modules.Dense(32, 5)),
        lambda: model[2].linear.weight.data.mul_(-2),
        lambda: setattr(model, "max_seq_length", 9),
        lambda: vars(model).update(prompts={"query": "a b c "}, default_prompt_name="query", truncate_dim=3),
    )
    for change in changes:
        change()
        assert np.allclose(embedder.embed(TEXTS), model.encode(TEXTS), atol=1e-4)


@pytest.mark.slow
def test_a_loaded_cross_encoder_is_run_with_its_own_activation_and_length(bert):
    model = CrossEncoder(bert, device="cpu", activation_fn=torch.nn.Tanh(), max_length=20)
    found = Classifier(model, tuned=False).classify(PAIRS[:3])
    assert np.allclose([each.scores for each in found], model.predict(PAIRS[:3]), atol=1e-4)
    with pytest.raises(ModelError, match=r"LeakyReLU\(negative_slope=0.3\)"):
        Classifier(CrossEncoder(bert, device="cpu", activation_fn=torch.nn.LeakyReLU(0.3)))
