"""Trainer and TRL's five, each set up as its manual says, on a few chats."""

import copy

import datasets
import transformers
import trl
from tiny import chat, training_arguments

QUESTIONS = ["What is the capital of Peru?", "Name a prime.", "Hi", "Write a line about rain, and keep it short."]
GOOD = ["Lima, on the coast.", "Seven.", "Hello! How can I help?", "Rain taps the glass.\n\nThe street shines."]
BAD = ["Quito", "Nine is one.", "Go away.", "It is wet"]
PROMPTS = [chat(question) for question in QUESTIONS]
CHATS = [chat(*pair) for pair in zip(QUESTIONS, GOOD, strict=True)]
CHATS[1] = chat(QUESTIONS[1], GOOD[1], "And an even one?", "Only two is.")


def replies(texts):
    return [[{"role": "assistant", "content": text}] for text in texts]


PAIRS = {"prompt": PROMPTS, "chosen": replies(GOOD), "rejected": replies(BAD)}
DATA = {
    "SFT": {"messages": CHATS},
    "DPO": PAIRS,
    "KTO": {"prompt": PROMPTS, "completion": replies([*GOOD[:2], *BAD[2:]]), "label": [True, True, False, False]},
    "Reward": PAIRS,
    "GRPO": {"prompt": PROMPTS},
}
KINDS = ["Trainer", *DATA]


def make_trainer(kind, model, tokenizer, folder, data=None, given=None, **settings):
    """`given` goes to the trainer, and `settings` to its arguments."""
    given, settings = dict(given or {}), {"per_device_train_batch_size": 2, "max_steps": 2} | settings
    if kind == "Trainer":
        if data is None:
            ids = [tokenizer.apply_chat_template(each)["input_ids"] for each in CHATS]
            data = {"input_ids": ids, "labels": ids}
        given.setdefault("data_collator", transformers.DataCollatorForSeq2Seq(tokenizer))
        arguments = training_arguments(transformers.TrainingArguments, folder, **settings)
    else:
        if kind in ("DPO", "KTO") and "peft_config" not in given:
            given["ref_model"] = copy.deepcopy(model)
        if kind == "GRPO":
            given["reward_funcs"] = lambda completion_ids, **_: [float(sum(ids) % 7) for ids in completion_ids]
            settings |= {"num_generations": 2, "max_completion_length": 6, "per_device_train_batch_size": 4}
        arguments = training_arguments(getattr(trl, f"{kind}Config"), folder, **settings)
    data = data or DATA[kind]
    dataset = datasets.Dataset.from_dict(data) if isinstance(data, dict) else data
    make = transformers.Trainer if kind == "Trainer" else getattr(trl, f"{kind}Trainer")
    return make(model, args=arguments, train_dataset=dataset, processing_class=tokenizer, **given)
