"""What each family of models expects of its special tokens, and the user's adjustments to that."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from padwise.editing.new_tokens import require_valid_tokens
from padwise.errors import PadwiseError

_CHATML = """\
{%- for message in messages %}
    {{- '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\\n' }}
{%- endif %}
"""
_INST = """\
{{- bos_token }}
{%- for message in messages %}
    {%- if message.role == 'system' %}
        {{- '<<SYS>>' + message.content + '<</SYS>>' }}
    {%- elif message.role == 'user' %}
        {{- '[INST]' + message.content + '[/INST]' }}
    {%- elif message.role == 'assistant' %}
        {{- message.content + eos_token }}
    {%- else %}
        {{- raise_exception('the roles are system, user and assistant, not ' + message.role) }}
    {%- endif %}
{%- endfor %}
"""


@dataclass(frozen=True)
class Preset:
    tokens: tuple[str, ...]  # from id 0 up
    roles: Mapping[str, str]
    single: str = "$A"  # the frame, as `TemplateProcessing` spells it
    pair: str = "$A $B:1"
    last_tokens: tuple[str, ...] = ()  # from the highest id down
    stops: tuple[str, ...] = ()  # none for a model that does not generate
    template: str | None = None
    has_segments: bool = False
    pieces: str = "bpe"  # the kind of SentencePiece model that the family's converters expect
    pinned: Mapping[str, int] = field(default_factory=dict)  # ids that the user chose

    @property
    def specials(self) -> tuple[str, ...]:
        return (*self.tokens, *self.last_tokens)

    def with_unk(self) -> "Preset":
        if "unk" in self.roles:
            return self
        return replace(self, tokens=(*self.tokens, "<unk>"), roles={**self.roles, "unk": "<unk>"})

    def adjusted(self, special_tokens: Sequence[str], reserve: int, token_ids: Mapping[str, int]) -> "Preset":
        extra = [*special_tokens, *(f"<|reserved_{number}|>" for number in range(reserve))]
        require_valid_tokens(extra)
        for token in set(extra) & set(self.specials):
            raise PadwiseError(f"The preset has {token} already. Leave it out.")
        grown = replace(self, tokens=(*self.tokens, *extra))

        pinned: dict[str, int] = {}
        for name, token_id in token_ids.items():
            token = self.roles.get(name, name)
            if token not in grown.specials:
                raise PadwiseError(
                    f"{name!r} is no role ({', '.join(self.roles)}) and no special token. Add it with --special-token."
                )
            if pinned.setdefault(token, token_id) != token_id:
                raise PadwiseError(f"{token} is given the ids {pinned[token]} and {token_id}. Give it one.")
            for other in (each for each in pinned if each != token and pinned[each] == token_id):
                raise PadwiseError(f"{other} and {token} are both given the id {token_id}. Give each its own.")
        return replace(grown, pinned=pinned)

    def require_room(self, size: int) -> None:
        for token, token_id in self.pinned.items():
            if not 0 <= token_id < size:
                raise PadwiseError(f"{token} is given the id {token_id}, outside 0 to {size - 1}. Choose another.")

    def in_order(self, pieces: Sequence[str]) -> list[str]:
        """Put each special token at its id in a trained vocabulary. One that loses its id takes the first free."""
        self.require_room(size := len(pieces))
        usual = dict(enumerate(self.tokens)) | {size - 1 - n: token for n, token in enumerate(self.last_tokens)}
        placed = {token_id: token for token_id, token in usual.items() if token not in self.pinned}
        placed |= {token_id: token for token, token_id in self.pinned.items()}
        taken = set(placed.values())
        rest = (piece for piece in dict.fromkeys([*self.specials, *pieces]) if piece not in taken)
        return [placed.get(token_id) or next(rest) for token_id in range(size)]


PRESETS = {
    "bert": Preset(
        tokens=("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"),
        roles={"pad": "[PAD]", "unk": "[UNK]", "cls": "[CLS]", "sep": "[SEP]", "mask": "[MASK]"},
        single="[CLS] $A [SEP]",
        pair="[CLS] $A [SEP] $B:1 [SEP]:1",
        has_segments=True,
        pieces="unigram",
    ),
    "roberta": Preset(
        tokens=("<s>", "<pad>", "</s>", "<unk>", "<mask>"),  # its positions start after the pad's id of 1
        roles={"pad": "<pad>", "unk": "<unk>", "mask": "<mask>"}
        | {"bos": "<s>", "cls": "<s>", "eos": "</s>", "sep": "</s>"},
        single="<s> $A </s>",
        pair="<s> $A </s> </s> $B </s>",
        pieces="unigram",
    ),
    "gpt2": Preset(
        tokens=("<|pad|>", "<|endoftext|>"),
        roles={"pad": "<|pad|>", "bos": "<|endoftext|>", "eos": "<|endoftext|>"},
        stops=("<|endoftext|>",),
    ),
    "t5": Preset(
        tokens=("<pad>", "</s>", "<unk>"),
        roles={"pad": "<pad>", "eos": "</s>", "unk": "<unk>"},
        single="$A </s>",
        pair="$A </s> $B </s>",
        last_tokens=tuple(f"<extra_id_{number}>" for number in range(100)),
        stops=("</s>",),
        pieces="unigram",
    ),
    "llama": Preset(
        tokens=("<pad>", "<s>", "</s>", "<unk>", "[INST]", "[/INST]", "<<SYS>>", "<</SYS>>"),
        roles={"pad": "<pad>", "bos": "<s>", "eos": "</s>", "unk": "<unk>"},
        single="<s> $A",
        pair="<s> $A <s>:1 $B:1",
        stops=("</s>",),
        template=_INST,
    ),
    "chatml": Preset(
        tokens=("<|pad|>", "<|im_start|>", "<|im_end|>", "<|endoftext|>"),
        roles={"pad": "<|pad|>", "eos": "<|im_end|>"},
        stops=("<|im_end|>", "<|endoftext|>"),
        template=_CHATML,
    ),
}
