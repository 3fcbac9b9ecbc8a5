"""The reference for any batch: each of its rows, run alone through a model that padwise has not touched."""

import copy

import torch

from padwise import unpad


def padded(rows, side="right", pad_id=1):
    width = max(map(len, rows))

    def pad(row, filler):
        return [*row, *[filler] * (width - len(row))] if side == "right" else [*[filler] * (width - len(row)), *row]

    ids, mask = [pad(row, pad_id) for row in rows], [pad([1] * len(row), 0) for row in rows]
    return {"input_ids": torch.tensor(ids), "attention_mask": torch.tensor(mask)}


def logits_alone(model, rows):
    """[tokens, vocabulary], row after row."""
    return torch.cat([model(input_ids=torch.tensor([row], device=model.device)).logits[0] for row in rows if len(row)])


def difference(found, expected):
    """The largest for any token, as a share of the spread of its logits."""
    found, expected = found.detach().clamp(min=-1e4), expected.detach().clamp(min=-1e4)
    return float(((found - expected).norm(dim=-1) / (expected - expected.mean(-1, True)).norm(dim=-1)).max())


def gradients(model, loss):
    loss.backward()
    found = torch.cat(
        [(torch.zeros_like(each) if each.grad is None else each.grad).flatten().float() for each in model.parameters()]
    )
    model.zero_grad()
    return found


def assert_same_gradients(found, expected, tolerance=1e-3):
    assert (found - expected).norm() <= tolerance * expected.norm()


def with_unpadded_copy(model, **options):
    return model, unpad(copy.deepcopy(model), **options)


def tokens_through_first_mlp(model):
    """A list that gets the number of tokens in each of its calls."""
    seen = []
    mlp = next(
        each for name, each in model.named_modules() if name.endswith((".mlp", ".feed_forward", ".intermediate", ".wo"))
    )
    mlp.register_forward_pre_hook(lambda _, args: seen.append(args[0].shape[:-1].numel()))
    return seen
