"""A tiny random model of an image-text type, with the processor class that transformers has for it.

Most processors need torchvision, and `make test-vision` installs that. A test skips for a type that it cannot build.
"""

import copy
import inspect
import re
import sys
from functools import cache

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from tiny import slow
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers.models.auto import image_processing_auto, processing_auto, video_processing_auto
from transformers.utils import is_torchvision_available
from zoo import tiny_settings, with_random_weights

from padwise.checkpoint.architecture import has_image_positions

WITHOUT_TORCHVISION = ["idefics3", "gemma3", "llava"]
ALL = [
    *WITHOUT_TORCHVISION,
    *"""aya_vision cohere2_vision exaone4_5 gemma4 glm46v glm4v glm4v_moe glm5_next got_ocr2 granite_docling
    hyperclovax_vision_v2 idefics2 internvl kimi_k25 lfm2_vl lfm3_vl lighton_ocr llava_next llava_next_video
    llava_onevision minicpm_ocr minicpmv4_6 minicpmv4_7 mistral3 ovis2_5 paddleocr_vl paligemma qwen2_5_vl qwen2_vl
    qwen3_5 qwen3_5_moe qwen3_vl qwen3_vl_moe qwen4 qwen4_moe smolvlm video_llama_3 video_llava""".split(),  # noqa: SIM905
]


def types(*names):
    """Cases for these types, of which those that need torchvision are left to `make test-vision`."""
    return [each if each in WITHOUT_TORCHVISION else pytest.param(each, marks=pytest.mark.vision) for each in names]


EVERY_TYPE = [*types(*ALL[:1]), *map(slow, ALL[1:3]), *types(*ALL[3:])]

TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<|turn|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{% if part.type == 'image' %}PLACEHOLDER{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}"
    "{{ eos_token }}\n{% endfor %}{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)

_CAPS = {r"vocab_size(_per_layer_input|_base)?$": 512, "^max_position_embeddings$": 8192, "^window_size$": 1 << 20}
_CAPS |= {"^index_topk$": 1 << 20}
_SMALL_IMAGES = {"vision_config": {"image_size": 56, "patch_size": 14}}
_THREE_AXES = {"text_config": {"rope_parameters": {"mrope_section": [2, 3, 3]}}}
_WINDOWED_MERGER = {"insert_layer_id": 0, "vision_config": {"insert_layer_id": 0}}
# Where scaling down a default config is not enough, or leaves out what published models have.
_CONFIGS = {
    **dict.fromkeys(["glm46v", "glm4v", "paddleocr_vl", "qwen2_vl"], _THREE_AXES),
    **dict.fromkeys(["idefics3", "llava", "smolvlm"], _SMALL_IMAGES),
    **dict.fromkeys(["minicpmv4_6", "minicpmv4_7"], _WINDOWED_MERGER),
    "aya_vision": {"vision_config": {"image_size": 56}},
    "gemma3": _SMALL_IMAGES | {"mm_tokens_per_image": 16},
    "gemma4": {"text_config": {"use_bidirectional_attention": "vision"}},
    "glm4v_moe": {"text_config": {"rope_parameters": {"mrope_section": [2, 1, 1]}}},
    "internvl": {"vision_config": {"image_size": [56, 56], "patch_size": [14, 14]}},
    "paligemma": {"projection_dim": 64, "vision_config": {"image_size": 56, "projection_dim": 64}},
    "qwen3_vl": {"vision_config": {"deepstack_visual_indexes": [0, 1]}},
}
_PROCESSORS = {
    **{name: {"image_seq_len": 4} for name in ("idefics3", "smolvlm")},
    "aya_vision": {"patch_size": 28, "img_size": 56},
    "gemma3": {"image_seq_length": 16},
    "internvl": {"image_seq_length": 4},
    "llava_onevision": {"num_image_tokens": 729},
}
_IMAGE_PROCESSORS = {
    **{name: {"size": {"longest_edge": 112}} for name in ("idefics3", "smolvlm")},  # for several tiles
    "gemma4": {"max_soft_tokens": 70},
    "internvl": {"size": {"height": 56, "width": 56}},
    "paligemma": {"image_seq_length": 16},
}


def picture(seed, width=128, height=96):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8))


def chat(*content, reply="A cat."):
    """A question of these texts and images, and its reply."""
    parts = [{"type": "text", "text": x} if isinstance(x, str) else {"type": "image", "image": x} for x in content]
    return [{"role": "user", "content": parts}, {"role": "assistant", "content": [{"type": "text", "text": reply}]}]


def processed(processor, chats, **options):
    """What the processor itself makes of a batch of chats."""
    images = [[part["image"] for turn in each for part in turn["content"] if "image" in part] for each in chats]
    texts = [processor.apply_chat_template(each) for each in chats]
    options = {"add_special_tokens": False, "padding": True, "return_tensors": "pt", **options}
    if all(len(each) == 1 for each in images) and "GotOcr2" in type(processor).__name__:  # which takes no lists
        images = [image for (image,) in images]
    batch = processor(text=texts, images=images if any(images) else None, **options)
    return {name: value for name, value in batch.items() if name != "labels"}


def image_model(model_type):
    """Return a new model, and its processor."""
    config, processor = _config_and_processor(model_type)
    auto_class = transformers.AutoModelForImageTextToText
    return with_random_weights(auto_class, type(config).from_dict(config.to_dict()), 0.06), copy.deepcopy(processor)


def write_image_model(folder, model_type):
    model, processor = image_model(model_type)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


@cache
def _config_and_processor(model_type):
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {model_type}")
    if model_type not in WITHOUT_TORCHVISION and not is_torchvision_available():
        pytest.skip(f"the processor of {model_type} needs torchvision")
    kind = transformers.CONFIG_MAPPING[model_type]
    settings = tiny_settings(kind(), _CAPS)
    if model_type == "gemma4":  # whose default has no vision tower
        settings["vision_config"] = tiny_settings(transformers.Gemma4VisionConfig(), _CAPS)
    if "window_hidden_size" in (vision := settings.get("vision_config") or {}):
        vision |= {"window_hidden_size": 256, "window_intermediate_size": 192}
    config = kind(**_merged(settings, _CONFIGS.get(model_type, {})))
    try:
        processor = _processor(model_type, config)
    except ImportError:
        if is_torchvision_available():
            raise
        pytest.skip(f"in this transformers, the processor of {model_type} needs torchvision")
    for holder in (config, config.get_text_config()):
        for name in [name for name in vars(holder) if re.fullmatch(r"\w+_token_(id|index)", name)]:
            owners = (processor.tokenizer, processor)
            if token := next(filter(None, (getattr(each, name.rpartition("_")[0], None) for each in owners)), None):
                setattr(holder, name, processor.tokenizer.convert_tokens_to_ids(str(token)))
    config.get_text_config().eos_token_id = processor.tokenizer.eos_token_id
    if model_type == "aya_vision":  # whose processor writes another token for the template's
        config.image_token_id = processor.image_token_id
    return config, processor


def _merged(settings, changes):
    return settings | {
        name: _merged(settings[name], value) if isinstance(value, dict) else value for name, value in changes.items()
    }


def _processor(model_type, config):
    kind = getattr(transformers, processing_auto.PROCESSOR_MAPPING_NAMES[model_type])
    vision, accepted = config.vision_config, inspect.signature(kind.__init__).parameters
    arguments = {"tokenizer": _tokenizer(kind)}
    tables = {
        "image_processor": image_processing_auto.IMAGE_PROCESSOR_MAPPING_NAMES,
        "video_processor": video_processing_auto.VIDEO_PROCESSOR_MAPPING_NAMES,
        "feature_extractor": transformers.models.auto.feature_extraction_auto.FEATURE_EXTRACTOR_MAPPING_NAMES,
    }
    for name in tables.keys() & accepted:
        named = tables[name].get(model_type) or tables[name][kind.__module__.split(".")[2]]
        if isinstance(named, dict):
            named = named.get("torchvision" if is_torchvision_available() else "pil") or next(iter(named.values()))
        part = getattr(transformers, named)
        own = _IMAGE_PROCESSORS.get(model_type, {}) if name == "image_processor" else {}
        arguments[name] = part(**_sizes_for(part, vision) | own)
    for name in accepted.keys() & {"patch_size", "spatial_merge_size", "vision_feature_select_strategy"}:
        if value := getattr(config, name, None) or getattr(vision, name, None):
            arguments[name] = value
    if "num_additional_image_tokens" in accepted and "clip" in vision.model_type:
        arguments["num_additional_image_tokens"] = 1
    processor = kind(**arguments | _PROCESSORS.get(model_type, {}))
    opening = "<|picture|>" if has_image_positions(config) else ""  # Such a model must see where two images meet.
    placeholder = processor.boi_token if model_type == "gemma3" else processor.image_token
    processor.chat_template = TEMPLATE.replace("PLACEHOLDER", f"{opening}{placeholder}")
    return processor


def _sizes_for(part, vision):
    """The settings with which an image processor makes what this vision tower takes."""
    names = {
        "patch_size": "patch_size",
        "temporal_patch_size": "temporal_patch_size",
        "merge_size": "spatial_merge_size",
    }
    sizes = {
        ours: getattr(vision, theirs)
        for ours, theirs in names.items()
        if isinstance(getattr(part, ours, None), int) and isinstance(getattr(vision, theirs, None), int)
    }
    if isinstance(side := getattr(vision, "image_size", None), int):
        for name in ("size", "crop_size", "max_image_size"):
            edges = getattr(part, name, None)
            is_fixed = isinstance(edges, dict) and set(edges) in ({"height", "width"}, {"shortest_edge"})
            if is_fixed or (edges and name == "max_image_size"):
                sizes[name] = dict.fromkeys(edges, side)
    return sizes


def _tokenizer(processor_class):
    """A tokenizer of bytes, with each special token that the processor's source names or spells."""
    source = inspect.getsource(sys.modules[processor_class.__module__])
    roles = set(re.findall(r'tokenizer(?:\.|, ")(\w+?_token)(?:_id)?\b', source))
    roles = {each for each in roles if not re.match("convert|add_|(bos|eos|pad|unk)_token", each)}
    shape = "<{}>" if processor_class.__name__ == "Gemma3Processor" else "<|{}|>"  # It may use one as a regex.
    letters = ["<s>", "<pad>", "</s>", "<unk>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({letter: index for index, letter in enumerate(letters)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        **dict(zip(("bos_token", "pad_token", "eos_token", "unk_token"), letters, strict=False)),
        extra_special_tokens={role: shape.format(role) for role in sorted(roles)},
    )
    spelled = set(re.findall(r'"(<[^"{}<>\s]{2,40}>|\[[A-Z_]{3,12}\])"', source))
    tokenizer.add_tokens(["<|turn|>", "<|picture|>", *sorted(spelled)], special_tokens=True)
    return tokenizer


def labels_for(batch, processor):
    """Labels on all that follows the last turn's marker."""
    ids = batch["input_ids"]
    is_marker = ids == processor.tokenizer.convert_tokens_to_ids("<|turn|>")
    is_reply = (is_marker.flip(1).cumsum(1).flip(1) == 0) & (batch["attention_mask"] == 1)
    return torch.where(is_reply, ids, -100)
