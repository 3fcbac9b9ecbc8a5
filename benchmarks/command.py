"""`trl dpo` beside `padwise unpad -- trl dpo`, as whole commands. They must log the same losses and gradient norms."""

import argparse
import math
import os
import re
import sys
import tempfile
from itertools import islice
from pathlib import Path

import measure


def logged(name, output):
    return [float(each) for each in re.findall(rf"'{name}': '?([\d.e+-]+)", output)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="JSONL with prompt, chosen and rejected")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", type=int, default=8)
    args = parser.parse_args()
    os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_UPDATE_DOWNLOAD_COUNTS": "0"}

    with tempfile.TemporaryDirectory() as folder, args.data.open(encoding="utf-8") as lines:
        (data := Path(folder, "data")).mkdir()
        (data / "train.jsonl").write_text("".join(islice(lines, args.rows)), "utf-8")
        command = [Path(sys.executable).with_name("trl"), "dpo", "--model_name_or_path", args.model]
        command += ["--dataset_name", data, "--output_dir", Path(folder, "out"), "--dtype", "float32"]
        command += ["--per_device_train_batch_size", 4, "--num_train_epochs", 1, "--logging_steps", 1]
        command += ["--use_cpu", "--bf16", "false", "--report_to", "none", "--save_strategy", "no"]
        plain, ours = runs = [
            measure.run(list(map(str, each))) for each in (command, [*measure.PADWISE, "unpad", "--", *command])
        ]

    values = [[*logged("loss", run.output), *logged("grad_norm", run.output)] for run in runs]
    if not values[0] or not all(math.isclose(*pair, rel_tol=2e-3) for pair in zip(*values, strict=True)):
        sys.exit(f"The losses or the gradient norms differ: {values}")
    training = [logged("train_runtime", run.output)[0] for run in runs]
    for side, run, seconds in zip(("plain", "unpad"), runs, training, strict=True):
        print(f"{side:6} {run.seconds:6.1f} s in all, {seconds:6.1f} s of training")
    print(
        f"padwise is {plain.seconds / ours.seconds:.2f} times as fast, and {training[0] / training[1]:.2f} in training"
    )


if __name__ == "__main__":
    main()
