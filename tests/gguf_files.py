"""Small GGUF files, hard texts for them, and llama.cpp's own answers."""

import json
import random
import re
import shutil
import subprocess

import gguf
import numpy as np
import pytest
import torch
from tiny import BOS, CHATML, END, edit, edit_tokenizer, save_weights, write_chat_model
from tokenizers import Tokenizer
from tokenizers.processors import TemplateProcessing

_FRAGMENTS = [
    *"     \n\n\n\r\t\v\f\x1c\x04\x85\xa0\u1680\u2003\u2028\u3000\u200b\u200c\u200d\ufeff\ufffd\ue000\u0378",
    *"!\"#$%&'()*+,-./:;<=>?@[\\]^_`{|}“”…—。，、।،！：€©™±",
    *"aeZsStTdſİßÉéǅЖжαΣաაشאकาเ中文あカｶﾞ한글ㄱㄅＡﬁ𝐀𠀀🙂🫩",
    *"0123456789٣²½Ⅳ５\u0301\u0323\u093e\u094d\ufe0f",
    *("'s", "'T", "'re", "'LL", "'Ve", " the", "The", "HTTP", "camelCase", " word", "1234567", "2024", "\r\n", "    "),
    *("e\u0323\u0302", "\u1112\u1161\u11ab", "हिन्दी", "ÉCOLE", "IMGIMGABZ", "<sentinel:1>", "[\u200c", " " * 19),
]


def random_texts(count, seed=0, also=()):
    """Mixtures of all that some pre-tokenizer or normaliser tells apart."""
    fragments, rng = [*_FRAGMENTS, *also], random.Random(seed)
    return ["".join(rng.choices(fragments, k=rng.randint(1, 24))) for _ in range(count)]


def write_vocabulary(path, tensors=None, **keys):
    """Each key is under `tokenizer.ggml.`, unless it has a dot; None leaves it out."""
    writer = gguf.GGUFWriter(path, "llama")
    adders = {bool: writer.add_bool, int: writer.add_uint32, str: writer.add_string, np.int32: writer.add_int32}
    for key, value in keys.items():
        if value is not None:
            adders.get(type(value), writer.add_array)(key if "." in key else f"tokenizer.ggml.{key}", value)
    for name, tensor in (tensors or {}).items():
        writer.add_tensor(name, tensor)
    for step in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file, writer.close):
        step()
    return path


def write_gguf(path, model, saved, plain=(), **keys):
    """A Llama model as llama.cpp's converter lays it out. The added tokens in `plain` get the type of normal ones."""
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    control, ids = saved.get_added_tokens_decoder().keys() - set(plain), range(config.vocab_size)
    writer.add_tokenizer_model("gpt2")
    writer.add_token_list(list(map(saved.id_to_token, ids)))
    writer.add_token_types([gguf.TokenType.CONTROL if each in control else gguf.TokenType.NORMAL for each in ids])
    writer.add_token_merges([" ".join(pair) for pair in json.loads(saved.to_str())["model"]["merges"]])
    for key, value in keys.items():
        getattr(writer, f"add_{key}")(value)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        weight = parameter.detach().float()
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp rotates neighbours, and not halves
            weight = weight.reshape(-1, 2, config.head_dim // 2, config.hidden_size).transpose(1, 2).flatten(0, 2)
        writer.add_tensor(names.get_name(name, [".weight"]), weight.numpy())
    for step in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file, writer.close):
        step()
    return path


_TOOLS = "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
_CALLS = "{% for c in m.tool_calls or [] %}{{ c.function.name }}({{ c.function.arguments | tojson }}){% endfor %}"
_TEMPLATE = "{{ bos_token }}" + _TOOLS + CHATML.replace("{{ m.content }}", "{{ m.content }}" + _CALLS)


def convertible_model(folder):
    """A tiny model's folder, and a function that converts it with some keys changed. Its turn end is unusual."""
    folder = write_chat_model(folder)
    (folder / "tokenizer.json").write_text((folder / "tokenizer.json").read_text().replace("<|im_end|>", "<|over|>"))
    frame = TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    edit_tokenizer(folder, lambda tokenizer: setattr(tokenizer, "post_processor", frame))
    template = _TEMPLATE.replace("<|im_end|>", "<|over|>")
    edit(folder / "tokenizer_config.json", chat_template=template, eos_token="<|over|>")
    (folder.parent / "template.jinja").write_text(template)
    model = save_weights(folder, vocab_size=END + 1, max_position_embeddings=1024, tie_word_embeddings=False)
    with torch.no_grad():  # so that it writes printable ASCII, and never ends a turn
        model.lm_head.weight[90:] = 0
    keys = {"tokenizer_pre": "gpt-2", "bos_token_id": BOS, "eos_token_id": END, "add_bos_token": True}

    def convert(path, around="{}", **changes):
        chosen = keys | {"chat_template": around.replace("{}", template)} | changes
        return write_gguf(path, model, Tokenizer.from_file(str(folder / "tokenizer.json")), **chosen)

    return folder, convert


def run_llama_tokenize(path, text=""):
    if not shutil.which("llama-tokenize"):
        pytest.skip("llama-tokenize is not on PATH")
    command = ["llama-tokenize", "-m", path, "--stdin", "--ids", "--no-escape"]
    return subprocess.run(command, input=text.encode(), capture_output=True, check=False)


def llama_ids(path, text):
    result = run_llama_tokenize(path, text)
    assert result.returncode == 0, result.stderr.decode(errors="replace")[-500:]
    return json.loads(result.stdout)


def llama_stop_ids(path):
    """From the list that llama.cpp logs as it loads a file."""
    return set(map(int, re.findall(rb"EOG token += (\d+)", run_llama_tokenize(path).stderr)))
