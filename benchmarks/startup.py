"""`padwise check MODEL` beside a process that only loads `AutoTokenizer`."""

import argparse
import json
import sys

from measure import PADWISE, alternate, median, require_equal

PEER = """
import json, sys
{prelude}
from transformers import AutoTokenizer
tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
print(json.dumps([getattr(tokenizer, role + "_token_id") for role in ("pad", "bos", "eos", "unk")]))
"""
WITHOUT_TORCH = 'import os; os.environ["TRANSFORMERS_VERBOSITY"] = "error"; sys.modules["torch"] = None'


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()

    for model in args.models:
        commands = {
            "padwise check": [*PADWISE, "check", model, "--format", "json"],
            "AutoTokenizer": [sys.executable, "-c", PEER.format(prelude=""), model],
            "AutoTokenizer, torch hidden": [sys.executable, "-c", PEER.format(prelude=WITHOUT_TORCH), model],
        }
        runs = alternate(commands, args.rounds)
        ours = runs.pop("padwise check")
        roles = json.loads(ours[0].output)["roles"]
        ids = [roles[role] and roles[role]["id"] for role in ("pad", "bos", "eos", "unk")]
        print(f"{model}\n  {'padwise check':28} {median(ours):5.2f} s")
        for name, peer in runs.items():
            require_equal("roles", ids, json.loads(peer[0].output))
            print(f"  {name:28} {median(peer):5.2f} s   padwise takes {median(ours) / median(peer):.2f} times that")


if __name__ == "__main__":
    main()
