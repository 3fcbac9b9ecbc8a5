"""Seeded, generic damage to a right batch. It knows nothing of padwise's rules.

Each kind changes one unpadded row in place, and returns the first and last column of each place that it touched.
"""

import random
from dataclasses import dataclass
from itertools import groupby

import torch

X = -100


@dataclass
class Mutant:
    kind: str
    batch: dict
    places: dict  # for each damaged row


class Damage:
    """To one row. `tokens` names the array whose special tokens are damaged."""

    def __init__(self, row, special, rng, task, tokens):
        self.row, self.special, self.rng, self.task, self.tokens = row, special, rng, task, tokens
        self.ids, self.labels = row[tokens], row["labels"]

    def _a_special_token(self):
        return self.rng.choice([at for at, each in enumerate(self.ids) if each in self.special])

    def _in_line(self):
        """The arrays that have a column for each of the tokens."""
        is_apart = self.task == "seq2seq"
        return {
            key: values
            for key, values in self.row.items()
            if not is_apart or (key == "labels") == (self.tokens == "labels")
        }

    def _put(self, at, token):
        beside = min(at, len(self.ids) - 1)
        for key, values in self._in_line().items():
            is_label = key == "labels" and (self.task == "seq2seq" or (self.task == "causal" and values[beside] != X))
            values.insert(at, token if key == self.tokens or is_label else X if key == "labels" else values[beside])

    def _take(self, at):
        token = self.ids[at]
        for values in self._in_line().values():
            del values[at]
        return token

    def insert(self):
        self._put(at := self.rng.randrange(len(self.ids) + 1), self.rng.choice(self.special))
        return [(at, at)]

    def delete(self):
        self._take(at := self._a_special_token())
        return [(at - 1, at)]

    def replace(self):
        at = self._a_special_token()
        self.ids[at] = self.rng.choice([each for each in self.special if each != self.ids[at]])
        if self.task == "causal" and self.labels[at] != X:
            self.labels[at] = self.ids[at]
        return [(at, at)]

    def move(self):
        token = self._take(at := self._a_special_token())
        self._put(to := min(max(at + self._step(), 0), len(self.ids)), token)
        return [(min(at, to), max(at, to))]

    def _step(self):
        return self.rng.choice([-1, 1]) * self.rng.randint(1, 4)

    def _a_span(self):
        runs = groupby(range(len(self.labels)), lambda at: self.labels[at] != X)
        span = self.rng.choice([list(run) for is_trained, run in runs if is_trained])
        return span[0], span[-1] + 1

    def _train(self, columns):
        """Train these columns, and no others."""
        before, ids = list(self.labels), self.labels if self.task == "seq2seq" else self.row["input_ids"]
        self.labels[:] = [
            X if at not in columns else ids[at] if label == X else label for at, label in enumerate(before)
        ]
        return [(at, at) for at, label in enumerate(before) if label != self.labels[at]]

    def _respan(self, start_by, end_by):
        start, end = self._a_span()
        others = {at for at, label in enumerate(self.labels) if label != X and not start <= at < end}
        return self._train(others | set(range(start + start_by, end + end_by)))

    def shift_span(self):
        return self._respan(step := self._step(), step)

    def widen_span(self):
        step = self._step()
        return self._respan(min(step, 0), max(step, 0))

    def narrow_span(self):
        step = self._step()
        return self._respan(max(step, 0), min(step, 0))

    def invert_span(self):
        return self._train({at for at, label in enumerate(self.labels) if label == X}) and [(0, len(self.labels))]

    def shift_labels(self):
        self.labels[:] = [*self.labels[1:], X] if self.rng.random() < 0.5 else [X, *self.labels[:-1]]
        return [(0, len(self.labels))]


def flip_mask(batch, row, rng):
    start = rng.randrange(batch["attention_mask"].shape[1])
    batch["attention_mask"][row, start : (end := start + rng.randint(1, 6))] ^= 1
    return [(start, end - 1)]


def disturb_positions(batch, row, rng):
    positions = batch.setdefault(
        "position_ids", torch.arange(batch["input_ids"].shape[1]).repeat(len(batch["input_ids"]), 1)
    )
    at = rng.randrange(1, int(batch["attention_mask"][row].sum()) - 1)
    match rng.choice(["jump", "restart", "stall", "swap"]):
        case "jump":
            positions[row, at:] += rng.randint(1, 9)
        case "restart":
            positions[row, at:] -= at
        case "stall":
            positions[row, at:] = at
        case "swap":
            positions[row, [at, at + 1]] = positions[row, [at + 1, at]]
    return [(at, at + 1)]


OF_TOKENS = [Damage.insert, Damage.delete, Damage.replace, Damage.move]
OF_SPANS = [Damage.shift_span, Damage.widen_span, Damage.narrow_span, Damage.invert_span, Damage.shift_labels]
OF_BATCHES = [flip_mask, disturb_positions]


def padded(rows, pad_id):
    rows = [row | {"attention_mask": [1] * len(row["input_ids"])} for row in rows]
    fillers = {"input_ids": pad_id, "labels": X}
    return {
        key: torch.nn.utils.rnn.pad_sequence([torch.tensor(row[key]) for row in rows], True, fillers.get(key, 0))
        for key in rows[0]
    }


def mutants(rows, special, pad_id, task, rounds, seed):
    """Each kind of damage, to one row and to all, in each round."""
    rng = random.Random(seed)
    kinds = [*OF_TOKENS, *OF_SPANS, *OF_BATCHES[: 1 if task == "seq2seq" else 2]]  # T5 takes no positions
    for kind, is_all in ((kind, is_all) for _ in range(rounds) for kind in kinds for is_all in (False, True)):
        chosen = range(len(rows)) if is_all else [rng.randrange(len(rows))]
        copies = [{key: list(values) for key, values in row.items()} for row in rows]
        if kind in OF_BATCHES:
            batch = padded(copies, pad_id)
            places = {row: kind(batch, row, rng) for row in chosen}
        else:
            tokens = rng.choice(["input_ids", "labels"]) if task == "seq2seq" else "input_ids"
            places = {row: kind(Damage(copies[row], special, rng, task, tokens)) for row in chosen}
            batch = padded(copies, pad_id)
        yield Mutant(kind.__name__, batch, places)
