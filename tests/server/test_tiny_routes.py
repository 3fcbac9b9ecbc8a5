"""Each route gives what transformers gives, on models with random weights."""

import numpy as np
import pytest
import torch
from hub_models import BERT, reference
from serving import serving
from tiny import BOS, CHATML, END, START, chat, edit, edit_tokenizer, save_encoder, save_weights
from tokenizers.processors import TemplateProcessing
from transformers import AutoModel, AutoModelForSequenceClassification

TEXTS = ["Bees make honey.", "Paris is in France.", "Yes."]
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object", "properties": {}}}}]


def test_chats_completions_and_tokens(folder):
    edit(folder / "tokenizer_config.json", chat_template="<s>{% if tools %}{{ tools | tojson }}{% endif %}" + CHATML)
    frame = TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    edit_tokenizer(folder, lambda tokenizer: setattr(tokenizer, "post_processor", frame))
    model, tokenizer = save_weights(folder, vocab_size=END + 1, tie_word_embeddings=False), reference(folder)
    messages = chat("the user asks")
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    reply = model.generate(torch.tensor([prompt]), max_new_tokens=8, do_sample=False)[0, len(prompt) :]
    expected, options = tokenizer.decode(reply, skip_special_tokens=True), {"model": "m", "max_tokens": 8}
    with serving(folder) as server:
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


def test_embeddings(tmp_path):
    model = save_encoder(tmp_path, AutoModel)
    expected = [model(**reference(BERT)(text, return_tensors="pt"))[0][0].mean(0).tolist() for text in TEXTS]
    with serving(tmp_path, "--pooling", "mean") as server:
        found = server.client.embeddings.create(model="m", input=TEXTS).data
    assert np.allclose([each.embedding for each in found], expected, atol=1e-4)


def test_rerank(tmp_path):
    model, query = save_encoder(tmp_path, AutoModelForSequenceClassification, num_labels=1), "Where is Paris?"
    scores = [model(**reference(BERT)(query, text, return_tensors="pt")).logits.sigmoid().item() for text in TEXTS]
    with serving(tmp_path) as server:
        results = server.http.post("/v1/rerank", json={"query": query, "documents": TEXTS}).json()["results"]
    assert [each["index"] for each in results] == np.argsort(scores)[::-1].tolist()
    assert [each["relevance_score"] for each in results] == pytest.approx(sorted(scores, reverse=True), abs=1e-4)
