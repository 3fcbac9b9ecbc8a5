"""Small GGUF files, hard texts for them, and llama.cpp's own answers."""

import json
import random
import re
import shutil
import subprocess

import gguf
import numpy as np
import pytest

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
