"""Chats with images, against what the model's own processor makes of them."""

import base64
import copy
import io
import json
import pickle
import struct
import threading
import zlib
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest
import torch
from alone import difference
from hypothesis import given, settings
from hypothesis import strategies as st
from image_models import EVERY_TYPE, chat, image_model, picture, processed, types, write_image_model
from PIL import Image

from padwise import Collator, Generator, PadwiseError, SafeTokenizer, unpad

CAT, TALL = picture(0), picture(2, 96, 160)
ASKED = chat(CAT, "What is it?")


@pytest.fixture(scope="module")
def model_folder(tmp_path_factory):
    return write_image_model(tmp_path_factory.mktemp("images") / "model", "idefics3")


@pytest.fixture(scope="module")
def tok(model_folder):
    return SafeTokenizer(model_folder)


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        assert np.array_equal(found[name], value), name


def as_the_processor(processor, messages):
    arrays = {
        name: value.float() if value.is_floating_point() else value
        for name, value in processed(processor, [messages]).items()
    }
    del arrays["attention_mask"]
    return {
        name: value[0] if name.endswith("_ids") and "position" not in name else value for name, value in arrays.items()
    }


@pytest.mark.parametrize("model_type", EVERY_TYPE)
def test_the_ids_and_arrays_are_the_processors_and_batches_equal_each_row_alone(model_type):
    model, processor = image_model(model_type)
    tok = SafeTokenizer(model, tokenizer=processor)
    chats = [chat("See ", CAT, " What is it?"), chat("Only words."), chat(TALL, "And this?", reply="A long reply.")]
    if model_type not in ("got_ocr2", "paligemma"):  # which take one image a chat
        chats += [chat(CAT, " or ", TALL), chat(TALL, CAT, "Which?")]
    examples = [tok.encode_chat(each) for each in chats]
    for messages, example in zip(chats, examples, strict=True):
        assert tok.decode(example.labels) == f"{messages[1]['content'][0]['text']}</s>"
        if example.extras:
            found, expected = dict(example), as_the_processor(processor, messages)
            if model_type == "paligemma":  # whose answer needs a type of its own, or it would be read both ways
                assert found.pop("token_type_ids")[-3] == 1 != expected.pop("token_type_ids")[-3]
            assert_same({name: value for name, value in found.items() if name != "labels"}, expected)

    collate = Collator(model)
    with torch.no_grad():
        alone = torch.cat([model(**collate([each])).logits[0] for each in examples])
        if model_type not in ("paligemma", "qwen4_moe"):  # whose pads Collator refuses
            batch = collate(examples)
            assert difference(model(**batch).logits[batch["attention_mask"] == 1], alone) < 1e-3
        model = unpad(copy.deepcopy(model))
        assert difference(model(**Collator(model, flat=True)(examples)).logits[0], alone) < 1e-3


@pytest.mark.thorough
@pytest.mark.parametrize("model_type", types("idefics3", "qwen3_vl", "mistral3", "llava_next"))
def test_a_batch_is_the_processors(model_type):
    model, processor = image_model(model_type)
    chats = [chat(CAT, " or ", TALL), chat("Only words."), chat(TALL, "And this?")]
    batch = Collator(model, tokenizer=processor)(
        list(map(SafeTokenizer(model, tokenizer=processor).encode_chat, chats))
    )
    assert ("position_ids" in batch) == (model_type != "qwen3_vl")
    assert_same({name: batch[name] for name in batch.keys() - {"labels", "position_ids"}}, processed(processor, chats))


def test_each_tools_way_of_writing_an_image_gives_one_example(tok, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "cat.png").write_bytes(data := saved(CAT))
    encoded, text = base64.b64encode(data).decode(), {"type": "text", "text": "What is it?"}
    url, reply = f"data:image/png;base64,{encoded}", {"role": "assistant", "content": "A cat."}

    def asking(*content, **columns):
        return {
            "messages": [{"role": "user", "content": content[0] if content[1:] == () else list(content)}, reply],
            **columns,
        }

    turns = [{"from": "human", "value": "<image>What is it?"}, {"from": "gpt", "value": "A cat."}]
    rows = [
        asking({"type": "image", "text": None}, text, images=[CAT]),
        asking("What is it?", image=np.array(CAT)),
        asking("<image>What is it?", images=["cat.png"]),
        asking("<image>What is it?", images='["cat.png"]'),
        asking("<image>What is it?", images=[{"bytes": data, "path": "elsewhere.png"}]),
        asking("<image>What is it?", images=[encoded]),
        asking({"type": "image_url", "image_url": {"url": url, "detail": "auto"}}, text),
        asking({"type": "input_image", "image_url": url}, {"type": "input_text", "text": "What is it?"}),
        asking({"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": encoded}}, text),
        asking({"type": "image", "path": tmp_path / "cat.png"}, text),
        asking({"image": (tmp_path / "cat.png").as_uri()}, {"text": "What is it?"}),
        {"messages": [{"role": "user", "content": "What is it?", "images": [encoded]}, reply]},
        {"conversations": turns, "image": "cat.png"},
        {"question": "What is it?", "answer": "A cat.", "image": data, "image_url": "https://example.com/cat.png"},
    ]
    for row in rows:
        assert_same(tok.encode_record(row), tok.encode_chat(ASKED))
    assert_same(pickle.loads(pickle.dumps(tok)).encode_chat(turns, images="cat.png"), tok.encode_chat(ASKED))


@pytest.mark.thorough
def test_a_photo_is_turned_as_its_exif_says(tok):
    (exif := Image.Exif())[0x0112] = 6
    on_its_side = saved(TALL.transpose(Image.Transpose.ROTATE_90), exif=exif)
    assert_same(tok.encode_chat(chat(on_its_side, "Hi")), tok.encode_chat(chat(TALL, "Hi")))


@settings(max_examples=20)
@given(
    st.lists(
        st.sampled_from(["<image>", "<|turn|>", "<global-img>", "<fake_token_around_image>", "a ", "<"]), min_size=1
    )
)
def test_text_that_spells_a_placeholder_stays_text(tok, pieces):
    spelled = "".join(pieces)
    example, plain = tok.encode_chat(chat(spelled, CAT, spelled)), tok.encode_chat(chat("x", CAT, "x"))
    assert [each for each in example.input_ids if each >= 260] == [each for each in plain.input_ids if each >= 260]
    assert tok.decode(example.input_ids).count(spelled) >= 2
    assert tok.decode(example.labels) == "A cat.</s>"


@pytest.mark.thorough
@pytest.mark.parametrize("model_type", types("gemma3", "qwen3_vl"))
def test_a_cut_never_goes_through_an_image(model_type):
    model, processor = image_model(model_type)
    messages = chat("A ", CAT, " b ", TALL, " c")
    whole, kept = SafeTokenizer(model, tokenizer=processor).encode_chat(messages), set()
    for limit in range(5, len(whole.input_ids), 4):
        example = SafeTokenizer(model, limit, "truncate", tokenizer=processor).encode_chat(messages)
        assert example.input_ids == whole.input_ids[: len(example.input_ids)]
        assert len(example.input_ids) == len(whole.input_ids) - example.truncated <= limit
        model(**Collator(model)([example]))  # which raises unless the features match the placeholders
        kept.add(len(example.get("pixel_values", ())))
    assert len(kept) == 3


def test_each_example_of_a_split_chat_has_the_images_that_it_holds():
    model, processor = image_model("llava")
    forgetful = processor.chat_template.replace(
        "{% if message.content is string %}",
        "{% if loop.last and message.reasoning_content %}({{ message.reasoning_content }}){% endif %}"
        "{% if message.content is string %}",
    )
    messages = [
        each | {"reasoning_content": "Hm."} if each["role"] == "assistant" else each for each in ASKED + chat(TALL)
    ]
    examples = SafeTokenizer(model, tokenizer=processor, chat_template=forgetful).encode_turns(messages)
    assert [len(each["pixel_values"]) for each in examples] == [1, 2]


@pytest.mark.thorough
@pytest.mark.parametrize("batched", [True, False])
def test_a_mapped_data_set_whose_first_rows_have_no_image(tok, model_folder, batched):
    import datasets

    turns = [{"role": "user", "content": "What is it?"}, {"role": "assistant", "content": "A cat."}]
    rows = datasets.Dataset.from_dict({"messages": [turns] * 3, "images": [[], [], [CAT]]})
    rows = rows.cast_column("images", datasets.List(datasets.Image()))
    mapped, collate = rows.map(tok, batched=batched, batch_size=2, writer_batch_size=2), Collator(model_folder)
    expected = collate([tok.encode_chat(turns), tok.encode_chat(turns), tok.encode_chat(ASKED)])
    for rows in (
        mapped,
        mapped.with_format("numpy"),
        mapped.with_format("torch", columns=list(tok.encode_chat(ASKED))),
    ):
        assert_same(collate(list(rows)), expected)


def test_an_address_is_fetched_only_when_that_is_asked(tok, model_folder, tmp_path):
    CAT.save(tmp_path / "cat.png")
    asked = []
    handler = type("Handler", (SimpleHTTPRequestHandler,), {"log_message": lambda self, *_: asked.append(self.path)})
    with HTTPServer(("127.0.0.1", 0), partial(handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        messages = chat(f"http://127.0.0.1:{server.server_port}/cat.png", "What is it?")
        messages[0]["content"][0] = {"type": "image", "url": messages[0]["content"][0]["text"]}
        with pytest.raises(PadwiseError, match="fetched only with"):
            tok.encode_chat(messages)
        assert asked == []
        assert_same(SafeTokenizer(model_folder, fetch_images=True).encode_chat(messages), tok.encode_chat(ASKED))
        server.shutdown()


def png_of_size(width, height):
    header = b"IHDR" + struct.pack(">II", width, height) + saved(CAT)[24:29]
    return saved(CAT)[:12] + header + struct.pack(">I", zlib.crc32(header)) + saved(CAT)[33:]


@pytest.mark.parametrize(
    ("images", "text", "message"),
    [
        (["absent.png"], "<image>", r"image 1 \(absent.png\) is missing.*--image-folder"),
        (["/dev/zero"], "<image>", "is missing"),
        ([b"<html>"], "<image>", "is not an image"),
        ([CAT, saved(CAT, "JPEG")[:900]], "", "image 2 cannot be read"),
        ([png_of_size(10_000, 9_000)], "", "over 80,000,000 pixels"),
        ([png_of_size(10**6, 10**6)], "", "over 80,000,000 pixels"),
        ([None], "", "one of its images is empty"),
        ([CAT], "<image><image>", "2 <image> tags and 1 image"),
        ([], "<image>", "1 <image> tag and 0 images"),
        ([CAT, CAT], [{"type": "image"}], "1 image part and 2 images"),
        (None, [{"type": "image"}], "1 image part and 0 images"),
    ],
)
def test_a_bad_image_is_a_bad_row(tok, images, text, message):
    with pytest.raises(PadwiseError, match=message):
        tok.encode_chat([{"role": "user", "content": text}, ASKED[1]], images=images)


def test_an_image_is_never_left_out_in_silence(tok, model_folder):
    for row in ({"messages": chat("Hi"), "figure": CAT}, {"text": "A cat.", "image": CAT}):
        with pytest.raises(PadwiseError, match="images as a chat's parts or in an 'images' column"):
            tok.encode_record(row)
    with pytest.raises(PadwiseError, match="a model cannot write"):
        tok.encode_chat([chat("Draw.")[0], {**ASKED[0], "role": "assistant"}])
    with pytest.raises(PadwiseError, match="placeholders, and no pixel_values"):
        Collator(model_folder)([{"input_ids": tok.encode_chat(ASKED).input_ids}])
    with pytest.raises(PadwiseError, match="its images are not encoded"):
        Collator(model_folder)([{"input_ids": [5], "images": [CAT]}])


@pytest.mark.thorough
def test_the_engines_and_pack_refuse_images_by_name(model_folder, padwise, tmp_path):
    CAT.save(tmp_path / "cat.png")
    (tmp_path / "rows.jsonl").write_text(json.dumps({"prompt": "Hi", "completion": "Yes", "image": "cat.png"}))
    status, _, messages = padwise("pack", model_folder, "rows.jsonl", "--max-length", 99, "-o", "out.parquet")
    assert (status, "neither the engines nor packed files take images" in " ".join(messages.split())) == (2, True)
    assert "neither the engines" in Generator(model_folder).generate([ASKED[:1]], max_new_tokens=1)[0].error


@pytest.mark.slow
def test_a_real_model_gets_the_ids_that_transformers_gives():
    from hub_models import SMOL_VLM
    from transformers import AutoProcessor

    messages = chat("Compare ", picture(0, 200, 50), picture(1, 50, 120), " please.") + chat("Sure?", reply="Yes.")
    expected = AutoProcessor.from_pretrained(SMOL_VLM).apply_chat_template(messages, tokenize=True, return_dict=True)
    example = (tok := SafeTokenizer(SMOL_VLM)).encode_chat(messages)
    assert example.input_ids == expected["input_ids"][0]
    assert np.array_equal(example["pixel_values"], expected["pixel_values"])
    assert tok.decode(example.labels) == " A cat.<end_of_utterance> Yes.<end_of_utterance>"


def test_no_part_of_a_message_with_images_is_lost_or_misplaced(tok):
    def encoded(content, images=None):
        return dict(tok.encode_chat([{"role": "user", "content": content}, ASKED[1]], images=images))

    expected = dict(tok.encode_chat(ASKED))
    assert_same(encoded([{"type": "image", "image": CAT, "text": "What is it?"}]), expected)
    assert_same(
        dict(tok.encode_chat([{"role": "user", "content": "<image>What is it?", "images": [CAT]}, ASKED[1]])), expected
    )
    backwards = [{"type": "image", "index": 1}, {"type": "image", "index": 0}]
    assert_same(encoded(backwards, [CAT, TALL]), encoded([{"type": "image"}] * 2, [TALL, CAT]))
    with pytest.raises(PadwiseError, match="another in its column"):
        encoded([{"type": "image", "image": "a.png"}], ["b.png"])
    found = {"role": "tool", "content": [{"type": "image", "url": "a.png", "title": "A cat"}]}
    with pytest.raises(PadwiseError, match="beside 'title'"):
        tok.encode_chat([*ASKED, found])


@pytest.mark.parametrize("model_type", types("paligemma"))
def test_a_chat_with_no_image_does_not_see_its_own_answer(model_type):
    model, processor = image_model(model_type)
    tok, collate = SafeTokenizer(model, tokenizer=processor), Collator(model, tokenizer=processor)
    one, other = (model(**collate([tok.encode_chat(chat("Hi", reply=each))])).logits for each in ("Yes aa", "Yes bb"))
    assert torch.equal(one[:, :-4], other[:, :-4])
