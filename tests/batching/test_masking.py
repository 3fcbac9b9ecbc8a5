import numpy as np
import pytest
import torch
from hub_models import BERT, GPT2, ROBERTA, reference, safe
from tiny import PAD, edit
from torch.utils.data import DataLoader

from padwise import Collator, PadwiseError

TEXT = "The harbour was quiet 🙂 and the boats lay still under the fog. "


@pytest.mark.thorough
@pytest.mark.parametrize("name", [BERT, ROBERTA])
def test_the_shares_are_berts_and_special_tokens_stay(name):
    examples = [safe(name).encode(TEXT * (1 + n % 20), "Yes.") for n in range(600)]
    original = Collator(name, "classify", return_tensors="np")(examples)["input_ids"]
    batch = Collator(name, "mlm", return_tensors="np")(examples)
    ids, is_target = batch["input_ids"], batch["labels"] != -100
    is_special = np.isin(original, reference(name).all_special_ids)
    assert not (is_target & is_special).any()
    assert (ids == original)[~is_target].all()
    assert (batch["labels"] == original)[is_target].all()
    assert is_target[~is_special].mean() == pytest.approx(0.15, abs=0.005)
    assert (ids[is_target] == reference(name).mask_token_id).mean() == pytest.approx(0.8, abs=0.015)
    assert (ids == original)[is_target].mean() == pytest.approx(0.1, abs=0.015)


@pytest.fixture
def masked_lm(folder):
    edit(folder / "config.json", model_type="bert", architectures=["BertForMaskedLM"])
    edit(folder / "tokenizer_config.json", mask_token="<s>")
    return folder


def test_replacements_are_any_ordinary_token_and_no_other(masked_lm):
    batch = Collator(masked_lm, "mlm", mlm_probability=1)([{"input_ids": [5] * 60_000}])
    assert set(batch["input_ids"][0].tolist()) == {*range(PAD), PAD + 1}  # and no spare row


def test_a_seed_repeats_and_batches_workers_and_ranks_differ(masked_lm, monkeypatch):
    examples = [{"input_ids": list(range(200))}]

    def targets(seed=0, batches=2, **options):
        loader = DataLoader(examples * batches, collate_fn=Collator(masked_lm, "mlm", seed=seed), **options)
        return [tuple(batch["labels"][0].tolist()) for batch in loader]

    first = targets()
    assert first == targets()
    torch.manual_seed(0)
    others = targets(seed=1) + targets(num_workers=2) + targets(num_workers=2)
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert len(set(first + others + targets())) == 10


def test_a_batch_always_has_a_target_and_brought_labels_are_kept(masked_lm):
    collate = Collator(masked_lm, "mlm", mlm_probability=1e-9)
    assert collate([{"input_ids": [PAD + 2, 7]}])["labels"].tolist() == [[-100, 7]]
    batch = collate([{"input_ids": [5, 6], "labels": [-100, 9]}])
    assert (batch["input_ids"].tolist(), batch["labels"].tolist()) == ([[5, 6]], [[-100, 9]])


@pytest.mark.parametrize("labels", [[5, 6, 7], [-100, 6, 7]])
def test_labels_that_copy_the_ids_get_targets_as_no_labels_do(masked_lm, labels):
    rows = ({"input_ids": [5, 6, 7]}, {"input_ids": [5, 6, 7], "labels": labels})
    plain, copied = (Collator(masked_lm, "mlm", mlm_probability=0.5)([row] * 20) for row in rows)
    assert all(plain[key].equal(copied[key]) for key in plain)


@pytest.mark.parametrize(("name", "mask"), [("special_tokens_mask", [1, 0, 0, 1]), ("completion_mask", [0, 1, 1, 0])])
def test_a_mask_limits_the_targets(masked_lm, name, mask):
    batch = Collator(masked_lm, "mlm", mlm_probability=1)([{"input_ids": [5, 6, 7, 8], name: mask}] * 20)
    assert batch["labels"].tolist() == [[-100, 6, 7, -100]] * 20
    assert (batch["input_ids"][:, 1:3] != batch["labels"][:, 1:3]).float().mean() > 0.7


def test_needs_an_encoder_with_a_mask_token(masked_lm):
    with pytest.raises(PadwiseError, match="does not fit"):
        Collator(GPT2, "mlm")
    edit(masked_lm / "tokenizer_config.json", mask_token=...)
    with pytest.raises(PadwiseError, match="needs a mask token"):
        Collator(masked_lm, "mlm")([{"input_ids": [5]}])
