"""`check`, `show` and `check_batch` on images."""

import json

import pyarrow
import pyarrow.parquet
import pytest
import torch
import transformers as hf
from image_models import chat, image_model, labels_for, picture, processed, types, write_image_model
from PIL import Image, ImageFile

from padwise import Collator, SafeTokenizer, check, check_batch, unpad

CAT, TALL = picture(0), picture(2, 96, 160)
CHATS = [chat("See ", CAT, " What is it?"), chat(TALL, "And this?", reply="A longer reply.")]


@pytest.fixture(scope="module")
def model_folder(tmp_path_factory):
    return write_image_model(tmp_path_factory.mktemp("images") / "model", "idefics3")


def row(text, *images):
    turns = [{"role": "user", "content": text}, {"role": "assistant", "content": "A cat."}]
    return {"messages": turns, **({"images": list(images)} if images else {})}


def write_rows(folder, *rows):
    (folder / "pictures").mkdir(parents=True)
    CAT.save(folder / "pictures/cat.png")
    (exif := Image.Exif())[0x0112] = 6
    TALL.save(folder / "pictures/turned.jpg", exif=exif)
    TALL.save(folder / "pictures/tall.webp")
    for name in ("cat.png", "turned.jpg"):
        (folder / f"pictures/cut-{name}").write_bytes((folder / "pictures" / name).read_bytes()[:2000])
    (path := folder / "rows.jsonl").write_text("".join(json.dumps(each) + "\n" for each in rows))
    return path


def serious(report):
    return {each.rule: each for each in report.findings if each.severity != "note"}


def test_each_rows_length_is_that_of_its_example_and_no_photo_is_decoded(model_folder, tmp_path, monkeypatch):
    rows = [row("<image>Hi", "pictures/cat.png"), row("Hi"), row("Two", "pictures/turned.jpg", "pictures\\cat.png")]
    data, tok = write_rows(tmp_path, *rows), SafeTokenizer(model_folder, image_folder=tmp_path)
    lengths = sorted(len(tok.encode_record(each).input_ids) for each in rows)
    load = ImageFile.ImageFile.load

    def load_only_a_header(image):
        assert not image.tile or len(image.fp.getvalue()) < 1000
        return load(image)

    monkeypatch.setattr(ImageFile.ImageFile, "load", load_only_a_header)
    report = check(model_folder, data)
    assert (serious(report), list(report.data.lengths), report.data.images) == ({}, lengths, 3)
    assert f"[image 160x96: {lengths[-1] - lengths[-2] + 2 - len('Two'):,} tokens]" in report.to_html()


def test_missing_and_unreadable_images_unmatched_placeholders_and_cuts_are_found(model_folder, tmp_path):
    rows = [row("Hi", f"pictures/{name}") for name in ("tall.webp", "absent.png", "cut-cat.png", "cut-turned.jpg")]
    rows += [row("<image><image>", "pictures/cat.png"), row("Hi", "https://example.com/a.png"), row("<image>Hi")]
    findings = check(model_folder, write_rows(tmp_path, *rows), max_length=30).findings
    found = {(each.rule, each.severity): [place.row for place in each.locations] for each in findings}
    assert found["bad-image", "error"] == [2, 3, 4, 6]
    assert (found["placeholder-mismatch", "error"], found["placeholder-mismatch", "warning"]) == ([5], [7])
    assert found["image-cut", "error"] == [1]


@pytest.mark.thorough
def test_show_draws_an_image_in_parquet_as_one_piece(model_folder, padwise, tmp_path):
    write_rows(tmp_path)
    image = {"bytes": (tmp_path / "pictures/cat.png").read_bytes(), "path": None}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row("Hi", image)]), tmp_path / "rows.parquet")
    status, out, _ = padwise("show", model_folder, "--data", "rows.parquet")
    assert (status, out.count("[image 128x96: "), "<image>" in out) == (0, 1, False)


def changed(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


@pytest.mark.thorough
def test_ids_on_which_the_config_and_the_processor_disagree(tmp_path):
    folder = write_image_model(tmp_path / "model", "gemma3")
    assert "placeholder-mismatch" not in serious(check(folder))
    config = json.loads((folder / "config.json").read_text())
    changed(folder / "config.json", image_token_index=config["boi_token_index"])
    assert "The processor writes <image_token>" in serious(check(folder))["placeholder-mismatch"].message
    changed(folder / "config.json", **config | {"eoi_token_index": 40})
    assert "The tokenizer's eoi_token" in serious(check(folder))["placeholder-mismatch"].message


@pytest.mark.thorough
@pytest.mark.parametrize("model_type", types("llava", "qwen3_vl"))
def test_a_run_proves_padding_on_batches_with_images(model_type):
    model, processor = image_model(model_type)
    probe = check(model, tokenizer=processor, run=True).probe
    assert probe["images-right"].ok
    assert probe["images-left"].ok
    tower = next(each for name, each in model.named_modules() if name.endswith(("projector", "visual.merger")))
    with tower.register_forward_hook(lambda _, __, features: features + features.mean(0)):
        assert "With images" in serious(check(model, tokenizer=processor, run=True))["padding-changes-output"].message
    with tower.register_forward_hook(lambda _, __, features: features[..., 1:, :]):
        assert (
            "one chat with an image"
            in serious(check(model, tokenizer=processor, run=True))["placeholder-mismatch"].message
        )


def right_batch(model_type):
    model, processor = image_model(model_type)
    batch = Collator(model)(list(map(SafeTokenizer(model, tokenizer=processor).encode_chat, CHATS)))
    return model, processor, batch


def errors(batch, model, processor, **options):
    return [
        each.rule
        for each in check_batch(batch, model, tokenizer=processor, **options).findings
        if each.severity != "note"
    ]


@pytest.mark.thorough
@pytest.mark.parametrize("model_type", types("gemma3", "idefics3", "gemma4", "mistral3", "qwen3_vl", "minicpmv4_7"))
def test_right_batches_raise_nothing_and_a_lost_image_is_found(model_type):
    model, processor, batch = right_batch(model_type)
    report = check_batch(batch, model, tokenizer=processor, run=True)
    assert (serious(report), report.compared.run_alone) == ({}, 2)
    lost = {name: value[:1] if value.shape[:2] == batch["input_ids"].shape else value for name, value in batch.items()}
    if model_type not in ("gemma4", "minicpmv4_7"):  # for which only a run can count the features
        assert errors(lost, model, processor) == ["placeholder-mismatch"]


def test_token_types_are_held_against_the_processors():
    model, processor, batch = right_batch("gemma3")
    types = batch.pop("token_type_ids")
    assert errors(batch | {"token_type_ids": types}, model, processor) == []
    for wrong in (None, types * 0, types.roll(1, 1)):
        assert errors(batch | {"token_type_ids": wrong}, model, processor) == ["wrong-token-types"]


@pytest.mark.thorough
@pytest.mark.parametrize("model_type", types("qwen2_5_vl", "glm4v"))
def test_positions_are_held_against_the_models(model_type, tmp_path):
    model, processor, batch = right_batch(model_type)
    folder = write_image_model(tmp_path, model_type)
    own, counted = model.model.get_rope_index(**batch)[0], batch["attention_mask"].cumsum(1) - 1
    for name in (model, folder):
        for positions in (own, own + 5, torch.cat([counted[None], own])):
            assert errors(batch | {"position_ids": positions}, name, processor) == []
        for positions in (counted, counted.expand(3, -1, -1), own[[0, 2, 1]]):
            assert errors(batch | {"position_ids": positions}, name, processor) == ["wrong-image-positions"]
    assert errors(batch | {"mm_token_type_ids": None}, model, processor) == ["wrong-token-types"]
    swapped = batch | {"image_grid_thw": batch["image_grid_thw"].flip(0)}
    assert errors(swapped, model, processor) == ["placeholder-mismatch"]
    assert errors(batch | {"position_ids": counted}, unpad(model), processor, run=True) == []


@pytest.mark.thorough
def test_a_run_finds_what_differs_from_each_row_alone():
    model, processor = image_model("llava")
    batch = processed(processor, CHATS)
    model.model.multi_modal_projector.register_forward_hook(lambda _, __, features: features + features.mean(0))
    assert (
        errors(batch | {"labels": labels_for(batch, processor)}, model, processor, run=True)[0] == "differs-from-alone"
    )


def test_a_processors_template_that_is_not_the_tokenizers(folder):
    template = hf.AutoTokenizer.from_pretrained(folder).chat_template
    (folder / "chat_template.jinja").write_text(template)
    for stored, rules in ((template, set()), (template + "{# edited #}", {"templates-disagree"})):
        (folder / "chat_template.json").write_text(json.dumps({"chat_template": stored}))
        assert set(serious(check(folder))) == rules


def test_a_pair_whose_sides_differ_only_in_their_images_is_no_fault(model_folder, tmp_path):
    def side(name):
        return [
            {"role": "user", "content": [{"type": "image", "image": f"pictures/{name}"}]},
            {"role": "assistant", "content": "A cat."},
        ]

    for number, (other, is_found) in enumerate((("cat.png", True), ("tall.webp", False))):
        data = write_rows(tmp_path / str(number), {"chosen": side("cat.png"), "rejected": side(other)})
        assert ("chosen-equals-rejected" in serious(check(model_folder, data))) == is_found


def test_a_jpeg_with_damaged_tables_and_a_path_in_the_text_are_found(model_folder, tmp_path):
    data = write_rows(tmp_path, row("Hi", "damaged.jpg"), row("<img>pictures/cat.png</img>Hi"))
    photo = (tmp_path / "pictures/turned.jpg").read_bytes()
    table = photo.index(b"\xff\xc4") + 5
    (tmp_path / "damaged.jpg").write_bytes(photo[:table] + b"\xff" * 16 + photo[table + 16 :])
    found = serious(check(model_folder, data))
    assert {rule: each.locations[0].row for rule, each in found.items()} == {"bad-image": 1, "placeholder-mismatch": 2}


@pytest.mark.thorough
@pytest.mark.parametrize("model_type", types("qwen2_5_vl"))
def test_the_command_loads_a_processor_that_needs_torch(model_type, padwise, tmp_path):
    write_image_model(tmp_path / "model", model_type)
    data = write_rows(tmp_path, row("Hi", "pictures/cat.png"))
    _, out, _ = padwise("check", "model", data, "--format=json", OMP_NUM_THREADS="1")  # in a new interpreter
    assert json.loads(out)["data"]["images"] == 1


@pytest.mark.parametrize("model_type", types("paligemma"))
def test_text_that_would_see_its_own_answer_is_found(model_type):
    model, processor = image_model(model_type)
    batch = Collator(model, tokenizer=processor)([SafeTokenizer(model, tokenizer=processor).encode_chat(chat("Hi"))])
    kinds = batch.pop("token_type_ids")
    for given, is_found in (({"token_type_ids": kinds}, False), ({"token_type_ids": kinds * 0}, True), ({}, True)):
        assert ("wrong-token-types" in serious(check_batch(batch | given, model, tokenizer=processor))) == is_found
