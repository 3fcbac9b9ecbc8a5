"""The peak memory of `padwise generate`, `embed` or `classify` on a JSONL file, and on ten times its rows."""

import argparse
import tempfile
from pathlib import Path

from measure import PADWISE, run


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=["generate", "embed", "classify"])
    parser.add_argument("model")
    parser.add_argument("data", type=Path)
    args, options = parser.parse_known_args()

    peaks = []
    with tempfile.TemporaryDirectory() as folder:
        for times in (1, 10):
            data = Path(folder, f"{times}.jsonl")
            data.write_bytes(args.data.read_bytes() * times)
            peaks.append(run([*PADWISE, args.command, args.model, data, "-o", f"{data}.out", *options]).peak_mb)
    print(f"{peaks[0]:.0f} MB, then {peaks[1]:.0f} MB: {peaks[1] / peaks[0]:.2f} times as much")


if __name__ == "__main__":
    main()
