"""`Generator` in a training loop: what new weights cost, and how much of each chat's next turn is computed.

`weights` times taking up an optimizer's step, beside copying the weights and making a new `Generator`. `chats` runs
many chats over several turns, beside a `Generator` whose cache is emptied before each turn. Outputs are compared.
"""

import argparse
import copy
import gc
import json
import statistics
import sys
import time
from pathlib import Path

import peft
import torch
from measure import require_equal
from transformers import AutoModelForCausalLM

import padwise
from padwise.runtime.paged.sequence import common_length

KINDS = ("float32", "bfloat16", "lora")
FOLLOW_UPS = ("Are you sure? Check each step.", "Now say it in one sentence.", "What would you change?")


def timed(function, *arguments):
    """The wall time and the CPU time, and the result."""
    start, start_of_cpu = time.perf_counter(), time.process_time()
    result = function(*arguments)
    return (time.perf_counter() - start, time.process_time() - start_of_cpu), result


def load(name, kind):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16 if kind == "bfloat16" else torch.float32)
    return peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear")) if kind == "lora" else model


def time_weights(args, chats, kind):
    model = load(args.model, kind)
    twin, generator = copy.deepcopy(model), padwise.Generator(model)
    optimizer = torch.optim.SGD([each for each in model.parameters() if each.requires_grad], 1e-2)

    def sample(engine):
        return engine.generate(chats[:2], 4, 1.0, seed=0, logprobs=0)

    rounds, done = [], sample(generator)
    for _ in range(args.rounds + 1):  # The first warms caches, and is left out.
        ids = torch.tensor([done[0].prompt_ids[-16:] + done[0].token_ids])
        model.train()(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        times = {"copy": timed(twin.load_state_dict, model.state_dict())[0]}
        times["take up"] = timed(generator.generate, [])[0]  # A call with no prompt only follows the model.
        times["new Generator"], new = timed(padwise.Generator, model)
        before, done = done, sample(generator)
        require_equal("samples and their log-probabilities", done, sample(new))
        if done == before:
            sys.exit("The step changed nothing")
        rounds.append(times)
        del new
        gc.collect()
    print(f"{kind}: median seconds of {args.rounds} rounds, with {torch.get_num_threads()} threads")
    for name in rounds[0]:
        wall, cpu = zip(*(each[name] for each in rounds[1:]), strict=True)
        medians = f"{statistics.median(wall):6.2f} wall {statistics.median(cpu):6.2f} CPU"
        print(f"  {name:14} {medians}  (wall from {min(wall):.2f} to {max(wall):.2f})", flush=True)


def time_chats(args, chats):
    generators = {side: padwise.Generator(args.model) for side in ("kept", "emptied")}
    seen = [[] for _ in chats]  # each chat's ids that the model has read
    for turn in range(args.turns):
        generators["emptied"]._engine.scheduler.restart()
        results, lines = [], []
        for side, generator in generators.items():
            scheduler = generator._engine.scheduler
            reused = scheduler.reused_tokens
            (wall, cpu), done = timed(generator.generate, chats, args.tokens, 0)
            computed = sum(len(each.prompt_ids) for each in done) - (scheduler.reused_tokens - reused)
            lines.append(f"  {side:8} {computed:7,} of them computed {wall:6.1f} s wall {cpu:6.1f} s CPU")
            results.append(done)
        require_equal("replies", *results)
        total = sum(len(each.prompt_ids) for each in done)
        old = sum(common_length(ids, each.prompt_ids) for ids, each in zip(seen, done, strict=True))
        print(f"turn {turn + 1}: {total:,} prompt tokens, {total - old:,} new", *lines, sep="\n", flush=True)
        seen = [each.prompt_ids + each.token_ids[:-1] for each in done]
        follow_up = {"role": "user", "content": FOLLOW_UPS[turn % len(FOLLOW_UPS)]}
        chats = [
            [*chat, {"role": "assistant", "content": each.text}, follow_up]
            for chat, each in zip(chats, done, strict=True)
        ]
    cache = generators["kept"]._engine.model.cache
    print(f"A cached token takes {cache.bytes_per_block // cache.block_size:,} bytes")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=["weights", "chats"])
    parser.add_argument("data", type=Path, help="a JSONL file whose rows have messages")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--chats", type=int, default=40)
    parser.add_argument("--turns", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=32, help="the most in a reply")
    args = parser.parse_args()

    chats = [json.loads(line)["messages"] for line in args.data.read_text("utf-8").splitlines()[: args.chats]]
    if args.job == "chats":
        time_chats(args, chats)
    else:
        for kind in args.kinds:
            time_weights(args, chats, kind)


if __name__ == "__main__":
    main()
