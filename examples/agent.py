"""Reinforcement learning over several turns with a tool. What is trained is exactly what was sampled."""

import random
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

import padwise


def multiply(a: int, b: int) -> str:
    """Multiply two numbers.

    Args:
        a: One number.
        b: The other.
    """
    return str(int(a) * int(b))


def task():
    a, b = random.randint(12, 99), random.randint(12, 99)
    return [{"role": "user", "content": f"What is {a} times {b}?"}], a, b


def result(call):
    try:
        content = multiply(**call["function"]["arguments"])
    except (TypeError, ValueError) as error:
        content = f"Error: {error}"
    return {"role": "tool", "tool_call_id": call["id"], "content": content}


name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
random.seed(0)
tok = padwise.SafeTokenizer(name, chat_template=Path(__file__).with_name("tools.jinja").read_text())
model = padwise.unpad(AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32))
generator, collate = padwise.Generator(model), padwise.Collator(model)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

for _ in range(6):  # A few demonstrations teach it to try the tool.
    question, a, b = task()
    call = {"id": "1", "function": {"name": "multiply", "arguments": {"a": a, "b": b}}}
    turns = [{"role": "assistant", "tool_calls": [call]}, result(call), {"role": "assistant", "content": f"{a * b}."}]
    model(**collate([tok.encode_chat(question + turns, [multiply])])).loss.backward()
    optimizer.step()
    optimizer.zero_grad()

optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
for step in range(3):
    question, a, b = task()
    rollouts = [tok.rollout(question, [multiply]) for _ in range(6)]
    sampled = {rollout: [] for rollout in rollouts}  # the sampler's log-probabilities
    running = rollouts
    for turn in range(3):
        replies = generator.generate([each.input_ids for each in running], 48, temperature=1.0, logprobs=0)
        for rollout, reply in zip(running, replies, strict=True):
            sampled[rollout] += reply.logprobs
            calls = rollout.add_reply(reply.token_ids).get("tool_calls")
            if calls and turn < 2:
                rollout.add_messages([result(call) for call in calls])
        running = [each for each in running if each.messages[-1]["role"] == "tool"]

    rewards = torch.tensor([float(str(a * b) in each.messages[-1]["content"]) for each in rollouts])
    batch = collate([each.example() for each in rollouts])
    labels = batch.pop("labels")[:, 1:]
    logprobs = -torch.nn.functional.cross_entropy(model(**batch).logits[:, :-1].mT, labels, reduction="none")
    gap = (logprobs[labels != -100] - torch.tensor([each for row in sampled.values() for each in row])).abs().max()
    (-(rewards - rewards.mean()) @ logprobs.sum(1) / (labels != -100).sum()).backward()
    optimizer.step()
    optimizer.zero_grad()
    results = sum(message["role"] == "tool" for each in rollouts for message in each.messages)
    print(f"step {step}: reward {rewards.mean():.2f}, {results} calls, sampler and trainer differ by {gap:.1e}")
