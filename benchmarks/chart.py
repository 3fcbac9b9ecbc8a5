"""Draw docs/speed.svg from the tables in docs/benchmarks.md."""

import re
from pathlib import Path

from matplotlib import pyplot

DOCS = Path(__file__).parents[1] / "docs"
PANELS = {"Generation": "Generation, tokens a second", "Embedding": "Embedding, texts a second"}


def rates(section):
    """The first two columns of the section's table."""
    text = (DOCS / "benchmarks.md").read_text("utf-8").split(f"## {section}\n")[1].split("\n## ")[0]
    return {name.replace("`", ""): float(rate) for name, rate in re.findall(r"^\| (.+?) \| ([\d.]+) \|", text, re.M)}


def main():
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "padwise", "font.family": "sans-serif"})
    figure, axes = pyplot.subplots(1, 2, figsize=(10, 2.1), layout="constrained")
    for axis, (section, title) in zip(axes, PANELS.items(), strict=True):
        found = dict(sorted(rates(section).items(), key=lambda item: item[1]))
        colours = ["#1f6feb" if name == "padwise" else "#afb8c1" for name in found]
        axis.bar_label(axis.barh(list(found), list(found.values()), color=colours), fmt="%.0f", padding=4)
        axis.set_title(title, loc="left", fontsize=11, fontweight="bold")
        axis.set(xticks=[], xlim=(0, 1.12 * max(found.values())))
        axis.tick_params(length=0)
        axis.spines[:].set_visible(False)
    figure.savefig(DOCS / "speed.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
