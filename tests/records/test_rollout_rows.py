"""Recorded rollouts, under the names and with the padding that TRL and verl give them."""

import pytest
from tiny import random_model
from transformers import AutoModelForCausalLM

from padwise import Generator, RecordError
from padwise.records.columns import Fields
from padwise.records.record import Chat, Exchange, Group, Tokenized
from padwise.records.shapes import to_record
from padwise.records.training import training_record

X = -100
TRL = {"prompt_ids": [4, 5], "completion_ids": [6, 7, 8]}
VERL = {"prompts": [0, 4, 5], "responses": [6, 7, 8, 0], "attention_mask": [0, 1, 1, 1, 1, 1, 0]}


@pytest.mark.parametrize(
    "row",
    [
        TRL | {"env_mask": [1, 0, 1], "logprobs": [-0.1, 0.0, -0.3], "prompt": "a", "completion": "b"},
        TRL | {"completion_mask": [True, False, True]},
        {"prompt_ids": [0, 4, 5], "prompt_mask": [0, 1, 1], "completion_ids": [6, 7, 8, 0]}
        | {"completion_mask": [1, 1, 1, 0], "tool_mask": [1, 0, 1, 1]},
        {"prompt_ids": [4, 5], "response_ids": [6, 7, 8], "response_mask": [1.0, 0.0, 1.0]},
        {"prompt_ids": [4, 5], "response_ids": [6, 7, 8], "input_ids": [4, 5, 6, 7, 8], "loss_mask": [0, 0, 1, 0, 1]},
        VERL | {"response_mask": [1, 0, 1, 0], "input_ids": [0, 4, 5, 6, 7, 8, 0]},
    ],
)
def test_a_rollout_is_one_sequence_whose_labels_are_its_samples(row):
    assert training_record(row, Fields(), generates=True) == Tokenized([4, 5, 6, 7, 8], [X, X, 6, X, 8])


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (TRL | {"tool_mask": [1, 1]}, "'tool_mask' has 2 values, and 'completion_ids' has 3"),
        (TRL | {"tool_mask": [1, None, 1]}, "ones and zeros"),
        (TRL | {"logprobs": [-0.1] * 4}, "retokenized"),
        (TRL | {"prompt_ids": []}, "is empty"),
        (TRL | {"completion_ids": [[6], [7]]}, "flat list of integers"),
        (VERL | {"input_ids": [0, 4, 5, 6, 9, 8, 0], "response_mask": [1, 1, 1, 0]}, "not what was sampled"),
        (VERL | {"position_ids": [0, 0, 1, 0, 1, 2, 3]}, "do not count on by 1 at index 3"),
        (TRL | {"tool_mask": [1, -100, 1]}, "ones and zeros"),
        (TRL | {"logprobs": "[-0.1, -0.2]"}, "retokenized"),
    ],
)
def test_a_rollout_whose_columns_disagree_is_refused(row, cause):
    with pytest.raises(RecordError, match=cause):
        to_record(row, Fields())


def test_other_rows_with_such_names_are_no_rollouts():
    rejected = TRL | {"prompt": "a", "completion": "b", "label": False}
    assert to_record(rejected, Fields()) == Exchange("a", "b", is_rejected=True)
    assert isinstance(to_record({"question": "a", "responses": ["b", "c"]}, Fields()), Group)
    keyed = {"messages": [{"role": "user", "content": "a"}], "prompt_ids": [17], "response_ids": ["r-1"]}
    assert isinstance(to_record(keyed, Fields()), Chat)
    assert to_record(TRL | {"prompt": "a", "completion": "b"}, Fields()) == Exchange("a", "b")
    masked = TRL | {"input_ids": [4, 5, 6, 7, 8], "assistant_masks": [0, 0, 1, 0, 1]}
    assert to_record(masked, Fields()).labels == [X, X, 6, X, 8]


def test_verls_loss_on_pads_is_kept_for_the_checks():
    assert to_record(VERL | {"response_mask": [1, 1, 1, 1]}, Fields()).stored["labels"] == [X, X, X, 6, 7, 8, 0]


@pytest.mark.thorough
def test_generation_goes_on_from_a_rollouts_prompt():
    generator = Generator(random_model("llama", AutoModelForCausalLM, num_hidden_layers=1), tuned=False)
    assert generator.generate([VERL], 1)[0].prompt_ids == [4, 5]
