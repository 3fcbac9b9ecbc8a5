"""Small tokenizers, model folders and models with random weights, built in a moment."""

import json
from functools import cache
from itertools import accumulate, groupby, pairwise

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from padwise import PadwiseWarning
from padwise.records.options import ReadOptions
from padwise.records.source import open_data

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SPECIALS = ["<pad>", "<s>", "</s>", "<|im_start|>", "<|im_end|>"]
PAD, BOS, EOS, START, END = range(300, 305)
_CORPUS = "the user asks and the assistant answers; Assistant: then the system thinks. \n\n  12 apples, 34 pears"
NEEDS_CUDA = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")]
DEVICES = ["cpu", pytest.param("cuda", marks=NEEDS_CUDA)]


def slow(*values, **options):
    """A slow case of a parametrized test."""
    return pytest.param(*values, marks=pytest.mark.slow, **options)


def thorough(*values, **options):
    """A thorough case of a parametrized test."""
    return pytest.param(*values, marks=pytest.mark.thorough, **options)


@cache
def _trained():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    tokenizer.train_from_iterator([_CORPUS], trainers.BpeTrainer(vocab_size=PAD, initial_alphabet=alphabet))
    return tokenizer.to_str()


def byte_level(specials):
    tokenizer = Tokenizer.from_str(_trained())
    tokenizer.add_special_tokens(list(specials))
    return tokenizer


def write_chat_model(folder):
    folder.mkdir()
    byte_level(SPECIALS).save(str(folder / "tokenizer.json"))
    roles = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    edit(folder / "tokenizer_config.json", tokenizer_class="TokenizersBackend", chat_template=CHATML, **roles)
    ids = {"pad_token_id": PAD, "bos_token_id": BOS, "eos_token_id": EOS}
    sizes = {"vocab_size": 320, "max_position_embeddings": 256}
    edit(folder / "config.json", model_type="llama", architectures=["LlamaForCausalLM"], **sizes, **ids)
    edit(folder / "generation_config.json", eos_token_id=[EOS, END])
    return folder


def edit(path, **changes):
    """Set keys of a JSON file. The value `...` removes a key."""
    document = (json.loads(path.read_text("utf-8")) if path.exists() else {}) | changes
    path.write_text(json.dumps({key: value for key, value in document.items() if value is not ...}), "utf-8")


def edit_tokenizer(folder, change):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    change(tokenizer)
    tokenizer.save(str(folder / "tokenizer.json"))


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), "utf-8")
    return path


def chat(*texts):
    """Messages that take turns, the user first."""
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


def trained_runs(tok, example):
    """The text of each unbroken run of trained tokens."""
    return [tok.decode(list(run)) for trained, run in groupby(example.labels, lambda label: label != -100) if trained]


def random_model(model_type, auto_class, **settings):
    sizes = {
        "vocab_size": 320,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "initializer_range": 0.3,  # large enough for a leak to show
        "pad_token_id": 1,
        "bos_token_id": 0,
        "eos_token_id": 2,
    }
    torch.manual_seed(0)
    return auto_class.from_config(AutoConfig.for_model(model_type, **sizes | settings)).eval()


def unpacked(table, *columns):
    """Each sequence of a packed table, as a tuple of its columns, sorted."""
    return sorted(
        tuple(row[column][start:end] for column in columns)
        for row in table.to_pylist()
        for start, end in pairwise([0, *accumulate(row["seq_lengths"])])
    )


def loss_alone(model, examples, *, backward=False):
    """The mean loss for each trained token, running one sequence at a time in transformers' plainest call."""
    is_shifted = model.can_generate()
    weights = [sum(label != -100 for label in example["labels"][is_shifted:]) for example in examples]
    total = 0.0
    for example, weight in zip(examples, weights, strict=True):
        if weight:
            loss = model(**{key: torch.tensor([value]) for key, value in example.items()}).loss * weight / sum(weights)
            total += loss.item()
            if backward:
                loss.backward()
    return total


def training_arguments(kind, folder, **settings):
    quiet = {"report_to": [], "use_cpu": True, "save_strategy": "no", "disable_tqdm": True, "bf16": False}
    return kind(str(folder), **quiet | settings)


def save_weights(folder, dtype=torch.float32, shard="1GB", **settings):
    """Gives the chat model's folder weights, and leaves its generation config as it is."""
    generation = (folder / "generation_config.json").read_bytes()
    ids = {"pad_token_id": PAD, "bos_token_id": BOS, "eos_token_id": EOS, "max_position_embeddings": 256}
    model = random_model("llama", AutoModelForCausalLM, **ids | settings)
    with torch.no_grad():  # a trained row is no longer of the size that it started at, and a pad's starts at zero
        model.get_input_embeddings().weight.normal_(0, 1)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard)
    (folder / "generation_config.json").write_bytes(generation)
    return model


def save_encoder(folder, auto_class, **settings):
    """A BERT with the real tokenizer."""
    model = random_model("bert", auto_class, vocab_size=30522, pad_token_id=0, max_position_embeddings=64, **settings)
    for part in (model, AutoTokenizer.from_pretrained("google-bert/bert-base-uncased")):
        part.save_pretrained(folder)
    return model


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def read_rows(data, **options):
    return open_data(data, ReadOptions(**options))[0]


def notes_on(data, **options):
    return " ".join(note for row in read_rows(data, **options) for note in row.notes)


def ours(warned):
    """The garbage collector can add a warning about any earlier test's socket."""
    return [each for each in warned if each.category is PadwiseWarning]
