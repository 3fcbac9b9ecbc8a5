"""Audio and video are refused in every way in. So are images for a text model, and arrays that a batch would lack."""

import numpy as np
import pyarrow
import pytest
import torch
from tiny import CHATML, chat

from padwise import Collator, Example, PadwiseError, SafeTokenizer, pack_dataset

TEXT = {"type": "text", "text": "What is this?"}
PARTS = CHATML.replace(
    "{{ m.content }}",
    "{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for p in m.content %}{{ p.text if p.type == 'text' else '<s>' }}{% endfor %}{% endif %}",
)


@pytest.mark.parametrize(
    "message",
    [
        {"content": [{"type": "input_audio", "input_audio": {"data": "AAAA"}}]},
        {"content": [{"type": "video", "path": "a.mp4"}]},
        {"content": [{"type": "document", "source": {"data": "AAAA"}}]},
        {"content": [{"video": "a.mp4", "text": "What is this?"}]},
        {"content": [{"type": "tool_result", "content": [TEXT, {"type": "audio", "source": {}}]}]},
    ],
)
def test_a_message_with_media_is_refused_though_the_template_takes_it(folder, message):
    with pytest.raises(PadwiseError, match=r"message 1 has .*(no video|no audio|only text)"):
        SafeTokenizer(folder, chat_template=PARTS).encode_chat([{"role": "user", **message}, chat("", "A cat.")[1]])


def test_media_beside_a_chat_are_refused_and_empty_ones_are_none(folder):
    tok, messages = SafeTokenizer(folder), chat("What is this?", "A cat.")
    with pytest.raises(PadwiseError, match="has no processor for images"):
        tok.encode_chat(messages, images=[np.zeros((2, 2, 3))])
    with pytest.raises(PadwiseError, match="has no processor for images"):
        tok.encode_record({"messages": messages, "images": ["a.png"]})
    with pytest.raises(PadwiseError, match=r"'videos'.*no video"):
        tok.encode_record({"messages": messages, "videos": ["a.mp4"]})
    asked = {"role": "user", "content": [TEXT | {"image": None}], "images": []}
    assert tok.encode_record({"messages": [asked, messages[1]], "images": []}) == tok.encode_chat(messages)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("pixel_values_videos", torch.zeros(3, 2, 2)),
        ("image_grid_thw", [[1, 2, 2]]),
        ("input_features", np.zeros((2, 4))),
        ("images", [object()]),
        ("token_weights", np.array([0.5, 1.0])),
        ("bbox", [np.zeros(4), np.zeros(4)]),
        ("processed", {"patches": torch.zeros(2, 2)}),
        ("decoder_input_ids", (3, 4, 5)),
    ],
)
def test_a_collator_refuses_an_array_that_it_would_drop(folder, name, value):
    with pytest.raises(PadwiseError, match=f"Example 1 has.*'{name}'"):
        Collator(folder)([{"input_ids": [5]}, {"input_ids": [5, 6], name: value}])


def test_a_collator_pads_a_processors_token_types(folder):
    examples = [{"input_ids": [5]}, Example([5, 6], extras={"mm_token_type_ids": [0, 1]})]
    assert Collator(folder)(examples)["mm_token_type_ids"].tolist() == [[0, 0], [0, 1]]


def test_an_examples_extras_are_keys_like_any_other(folder):
    example = Example([5, 6, 7], extras={"completion_mask": [0, 0, 1]})
    assert dict(example) == {"input_ids": [5, 6, 7], "completion_mask": [0, 0, 1]}
    assert Collator(folder)([example])["labels"].tolist() == [[-100, -100, 7]]


def test_a_collator_ignores_what_no_model_takes(folder):
    notes = {"messages": chat("a"), "tags": np.array(["x"]), "id": torch.tensor(3), "offset_mapping": [(0, 1)]}
    assert Collator(folder)([{"input_ids": [5], "images": [], **notes}])["input_ids"].tolist() == [[5]]


def test_rows_with_media_are_not_packed():
    with pytest.raises(PadwiseError, match=r"'pixel_values'.*only text"):
        pack_dataset(pyarrow.table({"input_ids": [[5], [6]], "pixel_values": [None, [[0.5]]]}), 4)
