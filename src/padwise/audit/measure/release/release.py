"""A model beside the one that it was made from, and the comparisons that the rules read."""

from dataclasses import dataclass
from functools import cached_property

from padwise.audit.measure.release.configs import SettingChange, changed_settings
from padwise.audit.measure.release.ids import TextIds, Vocabularies, compare_texts
from padwise.audit.measure.release.templates import Rendered, render_chats
from padwise.audit.measure.release.token_types import Retyped, retyped_tokens
from padwise.audit.measure.release.weights import WeightChanges, compare_weights
from padwise.audit.measure.samples import Samples
from padwise.checkpoint.checkpoint import Checkpoint
from padwise.checkpoint.spec import TokenSpec, build_spec


@dataclass(frozen=True)
class Release:
    model: Checkpoint
    base: Checkpoint
    samples: Samples

    @cached_property
    def base_spec(self) -> TokenSpec:
        return build_spec(self.base)

    @property
    def is_conversion(self) -> bool:
        """Whether one of the two is a GGUF file, and the other is not."""
        return (self.model.gguf is None) != (self.base.gguf is None)

    @property
    def is_export(self) -> bool:
        """Whether this is a conversion, or the merge of an adapter that has a tokenizer. Neither trains anything."""
        return self.is_conversion or (self.is_merge and self.base.tokenizer_files is not self.base.files)

    @cached_property
    def weights(self) -> WeightChanges | str:
        """How the weights differ, or why they could not be compared."""
        return compare_weights(self.model, self.base, is_conversion=self.is_conversion)

    @property
    def is_copy(self) -> bool:
        """Whether the weights show no training: each tensor is the base's, or is rounded, damaged or missing."""
        if self.model.adapter or self.base.adapter or isinstance(self.weights, str):
            return False
        return self.weights.matrices > 0 and not self.weights.having("changed", "reshaped", "new", "not compared")

    @property
    def trains_nothing(self) -> bool:
        """Whether the model cannot have learned any change to its other files."""
        return self.is_export or self.is_copy

    @property
    def is_merge(self) -> bool:
        return self.base.adapter is not None and self.model.adapter is None

    @property
    def is_merged_into_tied(self) -> bool:
        """Whether a LoRA on only one of the embeddings and the head went into the one matrix that they share."""
        adapter, sides = self.base.adapter, (self.model, self.base)
        if adapter is None or not self.is_merge or len(adapter.tables_with_lora) != 1 or self.is_conversion:
            return False
        is_tied = all(each.input_rows is not None and each.head_rows is None for each in sides)
        is_own = not adapter.config.get("ensure_weight_tying") and self.base_spec.architecture.generates
        return is_tied and is_own and not self.has_same_tensors

    @property
    def has_same_tensors(self) -> bool:
        """Whether the weights were compared, and none differs."""
        return not isinstance(self.weights, str) and self.weights.matrices > 0 and not self.weights.tensors

    @cached_property
    def settings(self) -> list[SettingChange]:
        """The settings of the configs that differ."""
        return changed_settings(self.model, self.base)

    @cached_property
    def chats(self) -> list[Rendered]:
        return list(render_chats(self.model, self.base, (*self.samples.chats, *self.samples.whole_chats)))

    @cached_property
    def vocabularies(self) -> Vocabularies:
        return self.base.require_backend().get_vocab(), self.model.require_backend().get_vocab()

    @cached_property
    def moved_tokens(self) -> list[str]:
        """List the tokens that the two models have under different ids, the special ones first."""
        before, after = self.vocabularies
        moved = [text for text, token_id in before.items() if after.get(text, token_id) != token_id]
        return sorted(moved, key=lambda text: (text not in self.base.added_tokens, before[text]))

    @cached_property
    def retyped(self) -> Retyped:
        return retyped_tokens(self.model, self.base, *self.vocabularies)

    @cached_property
    def texts(self) -> TextIds:
        rendered = [text for chat in self.chats for text in (chat.before, chat.after) if text]
        return compare_texts(self.model, self.base, [*self.samples.texts, *rendered], self.vocabularies)
