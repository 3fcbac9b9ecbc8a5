"""Batches with one fault each, made as people make them, and batches that differ from padwise's on purpose.

Each is a function that gives the batch and its model.
"""

import copy
from functools import cache

import torch
import transformers as hf
from hub_models import BERT, GPT2, SMOL, T5, reference
from tiny import chat, random_model

from padwise.checkpoint.reading import read_checkpoint

X = -100
checkpoint = cache(read_checkpoint)
SYSTEM = "<|im_start|>system\nBe brief.<|im_end|>\n"
ASK = "<|im_start|>user\nName a prime.<|im_end|>\n<|im_start|>assistant\n"
END = "<|im_end|>\n"


def marked(*texts, name=SMOL, **options):
    """A row for each text, in which what stands between « and » is trained."""
    tokenizer, rows = reference(name), []
    for text in texts:
        parts = [tokenizer.encode(part, **options) for part in text.replace("»", "«").split("«")]
        labels = [each if number % 2 else X for number, part in enumerate(parts) for each in part]
        rows.append({"input_ids": [each for part in parts for each in part], "labels": labels})
    width, pad = max(len(row["labels"]) for row in rows), tokenizer.eos_token_id

    def padded(values, filler):
        return torch.tensor([each + [filler] * (width - len(each)) for each in values])

    ids, labels = ([row[key] for row in rows] for key in ("input_ids", "labels"))
    mask = padded([[1] * len(each) for each in ids], 0)
    return {"input_ids": padded(ids, pad), "attention_mask": mask, "labels": padded(labels, X)}


def twice(text, name=SMOL, **options):
    """Two rows of unequal lengths, so that only one can have been cut."""
    return marked(text, text.replace("Seven", "Seven, or else eleven"), name=name, **options), checkpoint(name)


def right():
    return twice(f"{SYSTEM}{ASK}«Seven.<|im_end|>»\n")


def changed(make, **changes):
    """Each change is a function of the batch. None removes the key."""

    def make_changed():
        batch, model = make()
        batch = batch | {key: change and change(batch) for key, change in changes.items()}
        return {key: value for key, value in batch.items() if value is not None}, model

    return make_changed


def moved_left(batch):
    return torch.nn.functional.pad(batch["labels"][:, 1:], (0, 1), value=X)


def inputs_and_targets(text, name):
    """Each row's ids[:-1] and ids[1:], padded afterwards."""
    batch, model = twice(text, name)
    mask = torch.nn.functional.pad(batch["attention_mask"][:, 1:], (0, 1))
    shifted = {"input_ids": batch["input_ids"].masked_fill(mask == 0, reference(name).eos_token_id)}
    shifted |= {"attention_mask": mask, "shift_labels": moved_left(batch)}
    return {key: value[:, :-1] for key, value in shifted.items()}, model


def eos_on_next_marker():
    """As LLaMA-Factory's `efficient_eos` has it."""
    batch, model = twice(f"{SYSTEM}{ASK}«Two.{END}<|im_start|>»{ASK.removeprefix('<|im_start|>')}«Seven.{END}»")
    return batch | {"labels": batch["labels"].masked_fill(batch["labels"] == 1, 2)}, model


def pairwise(convert, make=right):
    """With a causal mask for each pair of tokens."""
    batch, model = make()
    sees = (
        torch.ones(2 * batch["input_ids"].shape[1:], dtype=torch.bool).tril() & batch["attention_mask"][:, None].bool()
    )
    return batch | {"attention_mask": convert(sees[:, None])}, model


def packed_pairwise(*, is_parted):
    first = marked(f"{SYSTEM}{ASK}«Seven.{END}»")
    batch = {key: values.repeat(1, 2) for key, values in first.items()}
    causal = torch.ones(2 * first["input_ids"].shape[1:], dtype=torch.bool).tril()
    sees = torch.block_diag(causal, causal) if is_parted else torch.ones_like(causal).repeat(2, 2).tril()
    positions = torch.arange(len(causal)).repeat(1, 2)
    return batch | {"attention_mask": sees[None, None], "position_ids": positions}, checkpoint(SMOL)


def additive(sees):
    return torch.zeros(sees.shape).masked_fill(~sees, torch.finfo(torch.float32).min)


def tagged(*labels):
    model = random_model("bert", hf.AutoModelForTokenClassification, vocab_size=30522, pad_token_id=0, num_labels=3)
    batch = dict(reference(BERT)(["john lives in paris"])) | {"labels": [labels]}
    return batch, read_checkpoint(model, tokenizer=reference(BERT))


def masked_lm(*labels, ids=(101, 7592, 103, 2088, 102)):
    return {"input_ids": [ids], "labels": [labels]}, checkpoint(BERT)


def seq2seq():
    batch = reference(T5)(
        ["Say yes.", "Say no, twice."], text_target=["Yes", "No, no"], padding=True, return_tensors="pt"
    )
    return dict(batch) | {"labels": batch["labels"].masked_fill(batch["labels"] == 0, X)}, checkpoint(T5)


def bart_decoder():
    sizes = {"decoder_layers": 1, "decoder_attention_heads": 4, "decoder_ffn_dim": 48}
    ids = [[0, 7, 8, 9, 2]]
    return {"input_ids": ids, "labels": ids}, random_model("bart", hf.AutoModelForCausalLM, **sizes)


def with_stops(*stops):
    batch, model = right()
    live = random_model("llama", hf.AutoModelForCausalLM, vocab_size=49152, pad_token_id=2, eos_token_id=list(stops))
    return batch, read_checkpoint(live, tokenizer=model.tokenizer)


def scored(model_type, ids, mask, auto_class=hf.AutoModelForSequenceClassification, pad=1, **more):
    return {"input_ids": ids, "attention_mask": mask, **more}, random_model(model_type, auto_class, pad_token_id=pad)


def with_image(placeholders=4, tokenizers_id=5, trained=False):
    tokenizer = copy.deepcopy(reference(SMOL))
    tokenizer.add_special_tokens({"extra_special_tokens": []})
    tokenizer._set_model_specific_special_tokens({"image_token": tokenizer.decode([tokenizers_id])})
    config = hf.Qwen2VLConfig(image_token_id=5, text_config={"eos_token_id": 2, "bos_token_id": 1})
    with torch.device("meta"):
        model = hf.Qwen2VLForConditionalGeneration(config)
    image = tokenizer.image_token * placeholders
    text = f"{SYSTEM}{ASK}«Seven.<|im_end|>»\n".replace("Name", f"{image}Name")
    batch = marked(f"«{text.replace('«', '').replace('»', '')}»" if trained else text)
    batch["mm_token_type_ids"] = [[int(each == 5) for each in row] for row in batch["input_ids"]]
    return batch | {"pixel_values": [0], "image_grid_thw": [[1, 4, 4]]}, read_checkpoint(model, tokenizer=tokenizer)


def four(text, name=SMOL, *, width=None, on_left=False):
    """Rows of four lengths, from a text with a field for a number."""
    batch = marked(*(text.format("1, " * number) for number in range(4)), name=name)
    pads = (batch["attention_mask"] == 0).sum(1).tolist() if on_left else [0] * 4
    return {
        key: torch.stack([row.roll(by) for row, by in zip(rows, pads, strict=True)])[:, :width]
        for key, rows in batch.items()
    }, checkpoint(name)


def chunks(text, width, name=SMOL):
    ids = reference(name).encode(text)
    rows = [ids[:width], ids[width : 2 * width]]
    return {"input_ids": rows, "attention_mask": [[1] * width] * 2, "labels": rows}, checkpoint(name)


def templated(**options):
    text = reference(SMOL).apply_chat_template(chat("Name a prime.", "Seven."), tokenize=False, **options)
    return twice(f"«{text}»")


def prompt(text, name=SMOL):
    return {"input_ids": [reference(name).encode(text)]}, checkpoint(name), "generate"


def respaced(old, new):
    return four(f"«{SYSTEM}{ASK}{{}}Seven.<|im_end|>»".replace(old, new))


def default_system():
    return reference(SMOL).apply_chat_template(chat("Hi"), tokenize=False).partition("<|im_start|>user")[0]


def windows(width, ending=()):
    """Windows on a stream of documents."""
    words = ["rain fell on", "old stone roofs and then", "we slept through the night under", "what was left of them"]
    text = "<|endoftext|>".join(f"The {' '.join(words[n % 4 :] * (4 if ending else 1))}." for n in range(20))
    ids = reference(GPT2).encode(text.replace("<|endoftext|>", " ") if ending else text)
    rows = [[*ids[start : start + width], *ending] for start in range(0, 8 * width, width)]
    return {"input_ids": rows, "labels": rows}, checkpoint(GPT2)


def megatron(reply, key="labels"):
    """Every label is the next token, and a loss mask that stands under the labels says which count."""
    batch, model = twice(f"{SYSTEM}{ASK}{reply}")
    loss_mask = moved_left(batch) != X
    del batch["labels"]
    return batch | {key: batch["input_ids"].roll(-1, 1), "loss_mask": loss_mask.float()}, model


# By name: the first finding's rule and severity, and the batch.
FAULTS = {
    "labels shifted twice": ("labels-misaligned", "error", changed(right, labels=moved_left)),
    "labels not shifted for a head that needs it": ("labels-misaligned", "error", bart_decoder),
    "decoder inputs not shifted": (
        "labels-misaligned",
        "error",
        changed(seq2seq, decoder_input_ids=lambda batch: batch["labels"].clamp(min=0)),
    ),
    "only the prompt": ("wrong-span-trained", "error", lambda: twice(f"«{SYSTEM}{ASK}»Seven, I say.{END}")),
    "only the prompt, by completion_mask": (
        "wrong-span-trained",
        "error",
        changed(right, labels=None, completion_mask=lambda batch: (batch["labels"] == X) * batch["attention_mask"]),
    ),
    "a late start": ("wrong-span-trained", "warning", lambda: twice(f"{SYSTEM}{ASK}Seven is« one.<|im_end|>»\n")),
    "no response marker found": (
        "no-supervised-tokens",
        "error",
        changed(right, labels=None, assistant_masks=lambda batch: batch["labels"] * 0),
    ),
    "no ending in a chat": ("eos-not-trained", "error", lambda: twice(f"{SYSTEM}{ASK}«Seven.»")),
    "no ending in a text": ("eos-not-trained", "error", lambda: twice("«Seven is a prime.»", GPT2)),
    "no ending among the targets": ("eos-not-trained", "error", lambda: inputs_and_targets("«Seven is one.»", GPT2)),
    "no ending after a class, padded on the left": (
        "eos-not-trained",
        "error",
        lambda: four(f"{ASK.replace('prime', '{}prime')}«Yes»", on_left=True),
    ),
    "no ending after one prompt's replies": ("eos-not-trained", "error", lambda: four(f"{ASK}«{{}}{'2, ' * 4}3»")),
    "every chat cut": ("eos-not-trained", "warning", lambda: four(f"«{ASK}{{}}Two, or three.{END}»", width=16)),
    "no replies": ("wrong-span-trained", "warning", lambda: four(f"«{SYSTEM}<|im_start|>user\n{{}}Go.{END}»")),
    "empty replies": ("wrong-span-trained", "warning", lambda: four(f"{ASK.replace('prime', '{}prime')}«{END}»")),
    "a prompt with no reply opened": (
        "prompt-not-ready",
        "error",
        lambda: prompt(f"{SYSTEM}<|im_start|>user\nGo.{END}"),
    ),
    "a prompt cut in the user's turn": (
        "prompt-not-ready",
        "error",
        lambda: prompt(f"{SYSTEM}<|im_start|>user\nName a"),
    ),
    "a prompt that ends with EOS": ("prompt-not-ready", "error", lambda: prompt("Seven is<|endoftext|>", GPT2)),
    "a prompt that ends with a space": ("prompt-not-ready", "warning", lambda: prompt("Seven is ", GPT2)),
    "a prompt with no newline after its header": ("white-space-differs", "warning", lambda: prompt(SYSTEM + ASK[:-1])),
    "no newline after a turn": ("white-space-differs", "warning", lambda: respaced("<|im_end|>\n<", "<|im_end|><")),
    "carriage returns": ("white-space-differs", "warning", lambda: respaced("\n", "\r\n")),
    "an indent": ("white-space-differs", "warning", lambda: respaced("\n", "\n    ")),
    "a space before each role": ("white-space-differs", "warning", lambda: respaced("<|im_start|>", "<|im_start|> ")),
    "a space before each turn end": ("white-space-differs", "warning", lambda: respaced("<|im_end|>", " <|im_end|>")),
    "a reply templated apart": (
        "special-tokens-differ",
        "error",
        lambda: twice(f"{SYSTEM}<|im_start|>user\nGo.{END}«{SYSTEM}<|im_start|>assistant\nSeven.{END}»"),
    ),
    "a system turn after the template's own": (
        "special-tokens-differ",
        "error",
        lambda: twice(f"{default_system()}{SYSTEM}{ASK}«Seven.{END}»"),
    ),
    "one empty reply among others": (
        "wrong-span-trained",
        "warning",
        lambda: twice(f"{SYSTEM}{ASK}«{END}»{ASK}«Seven.{END}»"),
    ),
    "a pair with no token types": (
        "special-tokens-differ",
        "warning",
        lambda: ({"input_ids": [reference(BERT)("Is it?", "It is.").input_ids]}, checkpoint(BERT)),
    ),
    "an ending after each window": ("eos-in-mid-sentence", "warning", lambda: windows(39, [50256])),
    "Megatron's layout, with no ending": ("eos-not-trained", "error", lambda: megatron(f"«Seven.»{END}")),
    "shift_labels whose loss mask has no ending": (
        "eos-not-trained",
        "error",
        lambda: megatron(f"«Seven.»{END}", "shift_labels"),
    ),
    "messages as a string": ("wrong-format", "warning", lambda: twice(f"«{chat('Hi', 'Seven')}<|im_end|>»")),
    "past the positions": ("over-length", "error", lambda: ({"input_ids": [[7] * 1025]}, checkpoint(GPT2))),
    "an answer of UNK": ("unk-in-data", "warning", changed(seq2seq, labels=lambda _: [[3, 2, 3, 2, 1]] * 2)),
    "the decoder's mask turned round": (
        "real-token-masked",
        "error",
        changed(seq2seq, decoder_attention_mask=lambda batch: batch["labels"] == X),
    ),
    "a choice's pads attended": (
        "pad-attended",
        "error",
        lambda: scored("bert", torch.tensor([[[0, 7, 8, 2], [0, 2, 1, 1]]]), torch.ones(1, 2, 4), hf.AutoModel),
    ),
    "answers that are the inputs": (
        "labels-overwritten",
        "warning",
        changed(seq2seq, labels=lambda batch: batch["input_ids"].masked_fill(batch["input_ids"] == 0, X)),
    ),
    "no word has a class": ("no-supervised-tokens", "error", lambda: tagged(*[X] * 6)),
    "a span past the end": (
        "pad-pooled",
        "error",
        lambda: scored("bert", [[0, 7, 2]], [[1, 1, 1]], hf.AutoModelForQuestionAnswering, end_positions=[30]),
    ),
    "a generation prompt": ("eos-not-trained", "warning", lambda: templated(add_generation_prompt=True)),
    "an ending that is no stop": ("turn-end-not-stop", "error", lambda: with_stops(0)),
    "a turn end twice": ("double-eos", "error", lambda: twice(f"{SYSTEM}{ASK}«Seven.{END}<|im_end|>»")),
    "a turn end missing": (
        "special-tokens-differ",
        "warning",
        lambda: twice(f"{SYSTEM}{ASK.replace('<|im_end|>', '')}«Seven.{END}»"),
    ),
    "another name for a role": (
        "special-tokens-differ",
        "warning",
        lambda: twice(f"{SYSTEM}{ASK}«Two.{END}»{ASK.replace('user', 'human')}«Seven.{END}»"),
    ),
    "other names for all roles": (
        "special-tokens-differ",
        "warning",
        lambda: twice(f"«{SYSTEM}<|im_start|>human\nHi{END}<|im_start|>gpt\nSeven.{END}»"),
    ),
    "no [CLS]": ("special-tokens-differ", "warning", lambda: masked_lm(X, 1010, X, X, ids=(7592, 103, 2088, 102))),
    "Alpaca's text": (
        "wrong-format",
        "warning",
        lambda: twice("### Instruction:\nName a prime.\n\n### Response:\n«Seven.<|im_end|>»"),
    ),
    "markers as text": (
        "wrong-format",
        "error",
        lambda: twice(f"{SYSTEM}{ASK}«Seven.{END}»", split_special_tokens=True),
    ),
    "joined chats": ("packing-leaks", "error", lambda: twice(f"{SYSTEM}{ASK}«Seven.<|im_end|>»\n" * 2)),
    "joined documents": (
        "packing-leaks",
        "warning",
        lambda: (marked(*("«Seven is one.<|endoftext|>»" * n for n in (2, 3)), name=GPT2), checkpoint(GPT2)),
    ),
    "positions that jump": (
        "positions-jump",
        "error",
        changed(right, position_ids=lambda batch: batch["attention_mask"].cumsum(1) * 2),
    ),
    "a mask of zeros and ones, as floats": (
        "target-visible",
        "error",
        lambda: pairwise(torch.Tensor.float, lambda: (marked(f"{SYSTEM}{ASK}«Seven.{END}»"), checkpoint(SMOL))),
    ),
    "a causal mask over packed rows": ("packing-leaks", "error", lambda: packed_pairwise(is_parted=False)),
    "a one-token answer masked": (
        "wrong-span-trained",
        "warning",
        lambda: twice("Q: Seven? A: No«<|endoftext|>»", GPT2),
    ),
    "markers decoded away": ("wrong-format", "error", lambda: twice("user\nHi\nassistant\n«Seven.<|im_end|>»")),
    "word classes from column 0": ("labels-misaligned", "error", lambda: tagged(1, 0, 0, 2, X, X)),
    "cut after padding": (
        "empty-row",
        "warning",
        lambda: scored("llama", [[7, 2], [1, 1]], [[1, 1], [0, 0]], hf.AutoModel),
    ),
    "words looked up whole": (
        "unk-in-data",
        "warning",
        lambda: masked_lm(X, X, 7592, X, X, ids=(101, 100, 103, 100, 102)),
    ),
    "labels copied after masking": ("wrong-mlm-target", "error", lambda: masked_lm(X, X, 103, X, X)),
    "[SEP] as a target": ("wrong-mlm-target", "warning", lambda: masked_lm(X, X, 1010, X, 102)),
    "a reward model's other pad": ("pad-pooled", "error", lambda: scored("llama", [[7, 8, 2, 2]], [[1, 1, 0, 0]])),
    "a reward model's unset pad": ("pad-pooled", "error", lambda: scored("llama", [[7, 2]], [[1, 0]], pad=None)),
    "[CLS] under left padding": ("pad-pooled", "error", lambda: scored("roberta", [[1, 0, 7, 2]], [[0, 1, 1, 1]])),
    "a span in the pads": (
        "pad-pooled",
        "error",
        lambda: scored("bert", [[0, 7, 2, 1]], [[1, 1, 1, 0]], hf.AutoModelForQuestionAnswering, end_positions=[3]),
    ),
    "placeholders with labels": ("placeholder-trained", "warning", lambda: with_image(trained=True)),
    "another placeholder": ("placeholder-mismatch", "error", lambda: with_image(tokenizers_id=6)),
    "too few placeholders": ("placeholder-mismatch", "error", lambda: with_image(placeholders=3)),
}

CHOICES = {
    "each reply": right,
    "the whole chat": templated,
    "the newline after a turn end": lambda: twice(f"{SYSTEM}{ASK}«Seven.{END}»"),
    "the last reply": lambda: twice(f"{SYSTEM}{ASK}Two.{END}{ASK}«Seven.{END}»"),
    "the reply's header": lambda: twice(f"{SYSTEM}{ASK.replace('<|im_start|>a', '«<|im_start|>a')}Seven.{END}»"),
    "a space that one reply starts with": lambda: (
        marked(f"{SYSTEM}{ASK}« Two.{END}»", f"{SYSTEM}{ASK}«Seven, I say.{END}»"),
        checkpoint(SMOL),
    ),
    "two system turns of the user's own": lambda: twice(f"{SYSTEM}{SYSTEM.replace('brief', 'kind')}{ASK}«Two.{END}»"),
    "a prompt that starts the reply": lambda: prompt(f"{SYSTEM}{ASK}It is"),
    "windows on a stream": lambda: windows(24),
    "Megatron's layout": lambda: megatron("«Seven.<|im_end|>»\n"),
    "shift_labels with a loss mask": lambda: megatron("«Seven.<|im_end|>»\n", "shift_labels"),
    "a last EOS that only the mask hides": lambda: (
        {"input_ids": [[7, 50256, 50256]], "attention_mask": [[1, 0, 0]], "labels": [[7, 50256, X]]},
        checkpoint(GPT2),
    ),
    "a cut row": lambda: (marked(f"{SYSTEM}{ASK}«Two.{END}»", f"{SYSTEM}{ASK}«Seven, or else, if»"), checkpoint(SMOL)),
    "EOS as the label of the next marker": eos_on_next_marker,
    "no mask, on the right": changed(right, attention_mask=None),
    "no mask, and zeros as pads": changed(
        right, input_ids=lambda batch: batch["input_ids"] * batch["attention_mask"], attention_mask=None
    ),
    "weights as the loss mask": changed(right, labels=None, loss_mask=lambda batch: (batch["labels"] != X) / 2),
    "a chunk that starts at a turn end": lambda: chunks(f"{END}{ASK}Seven.{END}{ASK}Two.{END}", 18),
    "samples, of which some were cut": lambda: (
        marked(*(f"{ASK}«{text}»" for text in ("Two.<|im_end|>", "<|im_start|>" * 8, "1, 2, 3,"))),
        checkpoint(SMOL),
    ),
    "a mask of booleans for each pair": lambda: pairwise(torch.Tensor.bool),
    "an additive mask": lambda: pairwise(additive),
    "a block mask over packed rows": lambda: packed_pairwise(is_parted=True),
    "word classes": lambda: tagged(X, 1, 0, 0, 2, X),
    "a class for [CLS] and [SEP]": lambda: tagged(0, 1, 0, 0, 2, 0),
    "shift_labels": changed(right, labels=None, shift_labels=moved_left),
    "an ending that is only a target": lambda: inputs_and_targets("«Seven is one.<|endoftext|>»", GPT2),
    "labels shifted for a head that needs it": changed(bart_decoder, labels=lambda _: [[7, 8, 9, 2, X]]),
    "an ending among the stops": lambda: with_stops(0, 2),
    "a masked token": lambda: masked_lm(X, X, 1010, X, X),
    "an answer": seq2seq,
    "a reward model's own pad": lambda: scored("llama", [[7, 8, 1, 1]], [[1, 1, 0, 0]]),
    "an image": with_image,
}
