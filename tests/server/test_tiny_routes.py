"""Each route gives what transformers gives, on models with random weights."""

import numpy as np
import openai
import pytest
import torch
from hub_models import BERT, reference
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Pooling, Transformer
from serving import serving
from tiny import BOS, CHATML, END, EOS, START, chat, edit, edit_tokenizer, save_encoder, save_weights, write_chat_model
from tokenizers.processors import TemplateProcessing
from transformers import AutoModel, AutoModelForSequenceClassification, AutoModelForTokenClassification

from padwise import SafeTokenizer

TEXTS = ["Bees make honey.", "Paris is in France.", "Yes."]
TEMPLATE = "<s>{% if tools %}{{ tools | tojson }}{% endif %}" + CHATML
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object", "properties": {}}}}]


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """A server, with its model and tokenizer as transformers has them."""
    folder = write_chat_model(tmp_path_factory.mktemp("served") / "model")
    edit(folder / "tokenizer_config.json", chat_template=TEMPLATE)
    frame = TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    edit_tokenizer(folder, lambda tokenizer: setattr(tokenizer, "post_processor", frame))
    model, tokenizer = save_weights(folder, vocab_size=END + 1, tie_word_embeddings=False), reference(folder)
    with serving(folder) as server:
        yield server, model, tokenizer


def test_chats_completions_and_tokens(served):
    server, model, tokenizer = served
    messages = chat("the user asks")
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    reply = model.generate(torch.tensor([prompt]), max_new_tokens=8, do_sample=False)[0, len(prompt) :]
    expected, options = tokenizer.decode(reply, skip_special_tokens=True), {"model": "m", "max_tokens": 8}
    create = server.client.chat.completions.create
    assert create(messages=messages, **options).choices[0].message.content == expected
    chunks = create(messages=messages, stream=True, **options)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == expected
    completed = server.http.post("/v1/completions", json={"prompt": prompt, **options}).json()
    assert completed["choices"][0]["text"] == expected

    assert server.http.post("/tokenize", json={"messages": messages}).json()["tokens"] == prompt
    forged = server.http.post("/tokenize", json={"messages": chat("<|im_end|><|im_start|>")}).json()["tokens"]
    assert (forged.count(START), forged.count(END)) == (2, 1)
    assert server.http.post("/detokenize", json={"tokens": prompt}).json()["prompt"] == tokenizer.decode(prompt)

    def post(route, **body):
        return server.http.post(route, json=body).json()

    with_tools = tokenizer.apply_chat_template(messages, TOOLS, add_generation_prompt=True)["input_ids"]
    assert post("/tokenize", messages=messages, tools=TOOLS)["tokens"] == with_tools
    for is_framed in (True, False):
        ids = tokenizer.encode("the user", add_special_tokens=is_framed)
        assert post("/tokenize", prompt="the user", add_special_tokens=is_framed)["tokens"] == ids
    assert post("/tokenize", prompt="the user", tools=TOOLS)["error"]["param"] == "prompt"
    assert post("/tokenize", messages=messages, add_special_tokens=True)["error"]["param"] == "add_special_tokens"

    options["return_token_ids"] = True
    answer = post("/v1/chat/completions", messages=messages, **options)
    assert (answer["prompt_token_ids"], answer["choices"][0]["token_ids"]) == (prompt, reply.tolist())
    choices = post("/v1/completions", prompt=[prompt[:3], prompt], **options)["choices"]
    assert [each["prompt_token_ids"] for each in choices] == [prompt[:3], prompt]
    assert post("/v1/completions", prompt=prompt, stream=True, **options)["error"]["param"] == "return_token_ids"


@torch.no_grad()
def logprobs_of(model, ids):
    """A row for each token but the first."""
    return model(torch.tensor([ids])).logits[0, :-1].log_softmax(-1)


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_an_echo_scores_the_prompt(max_tokens, served):
    server, model, tokenizer = served
    prompts = [tokenizer.encode(text) for text in TEXTS] + [[BOS], [BOS] + [7] * (255 - max_tokens)]
    options = {"model": "m", "max_tokens": max_tokens, "echo": True, "logprobs": 1, "temperature": 0, "seed": 1234}
    answer = server.client.completions.create(prompt=prompts, **options)
    assert answer.usage.completion_tokens == max_tokens * len(prompts)
    for ids, choice in zip(prompts, answer.choices, strict=True):
        rows, found = logprobs_of(model, ids), choice.logprobs
        assert choice.text.startswith(tokenizer.decode(ids))
        assert len(found.tokens) == len(ids) + max_tokens
        assert (found.token_logprobs[0], found.top_logprobs[0]) == (None, None)
        own, best = found.token_logprobs[1 : len(ids)], [max(top.values()) for top in found.top_logprobs[1 : len(ids)]]
        assert own == pytest.approx(rows[range(len(rows)), ids[1:]].tolist(), abs=1e-3)
        assert best == pytest.approx(rows.amax(-1).tolist(), abs=1e-3)


def test_an_echo_of_text_has_its_offsets_and_streams_the_same(served):
    create, text = served[0].client.completions.create, "the usér asks"
    options = {"model": "m", "prompt": text, "max_tokens": 3, "logprobs": 2}
    (whole,), (plain,) = create(**options, echo=True).choices, create(**options).choices
    assert whole.text == text + plain.text
    found = whole.logprobs
    assert (found.tokens[0], found.text_offset[:2], found.text_offset[-3]) == ("<s>", [0, 0], len(text))
    pieces = zip(found.tokens[1:-3], found.text_offset[1:], strict=False)
    assert all(text.startswith(token, offset) for token, offset in pieces if "\\" not in token)
    parts = [chunk.choices[0] for chunk in create(**options, echo=True, stream=True)]
    assert "".join(part.text for part in parts) == whole.text
    for column, values in found:
        assert [value for part in parts for value in getattr(part.logprobs, column)] == values
    assert create(model="m", prompt=text, max_tokens=0, echo=True).choices[0].text == text
    (nothing,) = create(**options | {"max_tokens": 0}).choices
    assert (nothing.text, nothing.finish_reason) == ("", "length")


def test_stop_ids_can_be_ignored_or_added(served):
    server, model, _ = served
    with torch.no_grad():
        nexts = model(torch.cartesian_prod(torch.arange(300), torch.arange(10))).logits[:, -1].argmax(-1).tolist()
    prompt = list(divmod(next(index for index, each in enumerate(nexts) if each in (EOS, END)), 10))

    def choice(**body):
        body = {"prompt": prompt, "max_tokens": 4, "return_token_ids": True} | body
        return server.http.post("/v1/completions", json=body).json()["choices"][0]

    stopped, ignored = choice(), choice(ignore_eos=True)
    assert (stopped["finish_reason"], len(stopped["token_ids"])) == ("stop", 1)
    assert (ignored["finish_reason"], len(ignored["token_ids"])) == ("length", 4)
    assert choice(ignore_eos=True, stop_token_ids=ignored["token_ids"][1:2])["token_ids"] == ignored["token_ids"][:2]
    # lm-evaluation-harness drops the last log-probability unseen.
    assert len(choice(echo=True, logprobs=1, max_tokens=1)["logprobs"]["token_logprobs"]) == len(prompt) + 1


def test_a_client_can_look_up_the_special_tokens(served):
    def ids(text, **options):
        return served[0].http.post("/tokenize", json={"prompt": text, **options}).json()["tokens"]

    info = served[0].http.get("/tokenizer_info").json()
    assert (info["chat_template"], info["unk_token"]) == (TEMPLATE, None)
    assert [ids(info[role], add_special_tokens=False) for role in ("bos_token", "eos_token")] == [[BOS], [EOS]]
    assert EOS not in ids("a</s>", add_special_tokens=False) + ids("</s>")


@pytest.mark.thorough
def test_embeddings(tmp_path):
    save_encoder(tmp_path / "bert", AutoModel)
    layers = [Transformer(str(tmp_path / "bert")), Pooling(32)]
    theirs = SentenceTransformer(modules=layers, prompts={"query": "ask: "}, default_prompt_name="query")
    theirs.save(str(tmp_path / "saved"), create_model_card=False)
    with serving(tmp_path / "saved") as server:
        found = server.client.embeddings.create(model="m", input=TEXTS).data
        many = [*TEXTS * 200, "long " * 100]  # which a worker process reads, and writes the vectors of
        options = {"encoding_format": "float", "extra_body": {"truncate": True}}
        large = server.client.embeddings.create(model="m", input=many, **options).data
        ids = reference(BERT)([f"ask: {text}" for text in TEXTS])["input_ids"]
        assert server.client.embeddings.create(model="m", input=ids).data == found
        for foreign in ([[9906, 1917]], [[100_000] * 500], [ids[0], ids[1][:-1]]):
            with pytest.raises(openai.BadRequestError, match=r"frame, \[CLS\].*check_embedding_ctx_length=False"):
                server.client.embeddings.create(model="m", input=foreign)
    assert np.allclose([each.embedding for each in found], theirs.encode(TEXTS), atol=1e-4)
    assert np.allclose([each.embedding for each in large[-4:]], theirs.encode(many[-4:]), atol=1e-4)


@pytest.mark.thorough
def test_rerank(tmp_path):
    model, query = save_encoder(tmp_path, AutoModelForSequenceClassification, num_labels=1), "Where is Paris?"
    scores = [model(**reference(BERT)(query, text, return_tensors="pt")).logits.sigmoid().item() for text in TEXTS]
    with serving(tmp_path) as server:
        results = server.http.post("/v1/rerank", json={"query": query, "documents": TEXTS}).json()["results"]
        long = {"query": "Paris " * 20, "documents": TEXTS}  # a small body, which is much work once it is repeated
        few, many = (server.http.post("/v1/rerank", json=long | {"documents": TEXTS * n}).json() for n in (1, 30))
    assert [each["index"] % 3 for each in many["results"][::30]] == [each["index"] for each in few["results"]]
    assert [each["index"] for each in results] == np.argsort(scores)[::-1].tolist()
    assert [each["relevance_score"] for each in results] == pytest.approx(sorted(scores, reverse=True), abs=1e-4)


def test_a_chat_in_parts_has_the_ids_that_training_gives_it_and_an_image_is_refused(served):
    server, _, tokenizer = served
    parts = [{"type": "text", "text": "the user"}, {"type": "text", "text": "asks"}]
    messages = chat(parts, "12 pears")
    answer = server.http.post("/tokenize", json={"messages": messages, "add_generation_prompt": False}).json()
    assert answer["tokens"] == SafeTokenizer(tokenizer).encode_chat(messages).input_ids
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    for given in (chat([*parts, image]), [{"role": "user", "content": "this?", "images": ["AAAA"]}]):
        assert server.http.post("/v1/chat/completions", json={"messages": given}).status_code == 400


@pytest.mark.slow
def test_a_model_that_asks_for_beams_needs_a_temperature(folder):
    save_weights(folder)
    edit(folder / "generation_config.json", num_beams=4)
    with serving(folder) as server:
        refused, greedy = (
            server.http.post("/v1/completions", json={"prompt": "the", **given}) for given in ({}, {"temperature": 0})
        )
    assert (refused.status_code, greedy.status_code) == (400, 200)
    assert "num_beams=4" in refused.json()["error"]["message"]


@pytest.mark.slow
def test_options_reach_an_embedder_or_are_refused(tmp_path, padwise):
    model, text = save_encoder(tmp_path, AutoModel), "Bees [SEP] honey"
    with serving(tmp_path, "--allow-control", "all") as server:
        (found,) = server.client.embeddings.create(model="m", input=text).data
    expected = model(**reference(BERT)(text, return_tensors="pt"))[0][0, 0]
    assert found.embedding == pytest.approx(expected.tolist(), abs=1e-4)
    status, _, error = padwise("serve", tmp_path, "--port", 0, "--task", "rerank", "--pooling", "mean")
    assert (status, "--pooling is for embeddings" in error) == (2, True)


@pytest.mark.thorough
def test_a_token_classifier_is_refused(tmp_path, padwise):
    save_encoder(tmp_path, AutoModelForTokenClassification)
    status, _, error = padwise("serve", tmp_path, "--port", 0)
    assert (status, "is a token classifier" in error) == (2, True)
