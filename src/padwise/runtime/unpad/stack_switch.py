"""Switch an encoder-decoder's stacks, each to the fastest way without pads that its self-test proves right."""

from collections.abc import Iterator
from dataclasses import replace

from transformers import PreTrainedModel

from padwise.batching.pad_limits import PadLimits
from padwise.checkpoint.heads import Head
from padwise.checkpoint.loaded.stand_in import keeping_layers
from padwise.checkpoint.spec import TokenSpec
from padwise.errors import ModelError, suppress_unless_out_of_memory
from padwise.runtime.unpad.mixers import bypasses_interface, find_mixers
from padwise.runtime.unpad.planner import Planner
from padwise.runtime.unpad.proof import proving
from padwise.runtime.unpad.ragged import NO_INTERFACE, set_ragged_attention
from padwise.runtime.unpad.savings import Savings
from padwise.runtime.unpad.stack import MEMORY_MASK, Stack, stacks_of, takes
from padwise.runtime.unpad.stacks.proof import StackProof, hides_pad_ids, require_equal_classes
from padwise.runtime.unpad.unpadding import Unpadding
from padwise.runtime.unpad.wrapping import unwrap, wrap
from padwise.transformers_compat import attention_restorer, set_plain_attention


def switch_stacks(model: PreTrainedModel, spec: TokenSpec, limits: PadLimits) -> None:
    """Raise `ModelError` with the bare reason, or what the model raises, and then leave the model as it was."""
    decoder = model.get_decoder()
    if decoder is model or bypasses_interface(decoder):
        raise ModelError(NO_INTERFACE)
    encoder = model.get_encoder()
    if encoder not in stacks_of(model) and takes(encoder, "attention_mask") and takes(decoder, MEMORY_MASK):
        raise ModelError("its encoder takes padded sound or pixels, and may read those pads")
    if limits.safe_widths:
        raise ModelError("it swaps in other layers for short inputs")

    def take_references() -> dict[PreTrainedModel, StackProof]:
        return {each: StackProof(each, spec, is_decoder=each is decoder) for each in stacks_of(model)}

    restore_attention = attention_restorer(model)
    try:
        set_plain_attention(model)
        with keeping_layers(model), proving(model, take_references) as proofs:
            masks_pad_ids = hides_pad_ids(model, spec)
            stacks = {
                each: Stack(each, each is decoder, replace(limits, safe_widths=dict.fromkeys(proof.harmful_pads(), 0)))
                for each, proof in proofs.items()
            }
            for each in (model, *stacks):  # A stack may have a copy of the config.
                set_ragged_attention(each)
            unpadding = Unpadding(Planner.of(model, spec, frozenset(), frozenset(), has_mixers=False), [], None)
            unpadding.masks_pad_ids = masks_pad_ids
            unpadding.answers_questions = spec.architecture.head is Head.QUESTION_ANSWERING
            for each, proof in proofs.items():
                stacks[each] = _fastest(unpadding, stacks, stacks[each], proof)
            _wrap(unpadding, stacks)
            if spec.architecture.head is Head.SEQUENCE_CLASSIFIER:
                require_equal_classes(model, spec)
            unpadding.planner.savings = Savings()
    except BaseException:
        unwrap(model)
        restore_attention()
        raise


def _fastest(unpadding: Unpadding, stacks: dict[PreTrainedModel, Stack], slowest: Stack, proof: StackProof) -> Stack:
    for stack in _flat_ways(slowest):
        with suppress_unless_out_of_memory():
            _wrap(unpadding, stacks | {stack.module: stack})
            proof.require_separation()
            return stack
    _wrap(unpadding, stacks)
    proof.require_separation()
    return slowest


def _flat_ways(stack: Stack) -> Iterator[Stack]:
    if stack.has_capacity:
        return
    for generously in (False, True):
        yield replace(stack, is_flat=True, mixers=find_mixers(stack.module, generously=generously))


def _wrap(unpadding: Unpadding, stacks: dict[PreTrainedModel, Stack]) -> None:
    unwrap(unpadding.planner.model)
    unpadding.stacks, unpadding.mixers = (
        dict(stacks.items()),
        [mixer for each in stacks.values() for mixer in each.mixers],
    )
    wrap(unpadding)
