"""Build a `tokenizers` pipeline that gives the ids of a tiktoken encoding."""

from collections.abc import Mapping

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers

# A byte-level vocabulary spells printable bytes as themselves, and the others with the characters from U+0100 on.
_UNPRINTABLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
CHARACTER_OF_BYTE = {byte: 0x100 + index for index, byte in enumerate(_UNPRINTABLE)}


def from_tiktoken(ranks: Mapping[bytes, int], pattern: str, special: Mapping[str, int]) -> Tokenizer:
    """tiktoken merges the pair whose result has the lowest rank, so each way to make a token is a merge of its rank."""
    vocabulary = {token.decode("latin-1").translate(CHARACTER_OF_BYTE): rank for token, rank in ranks.items()}
    merges = [
        (token[:at], token[at:])
        for token in sorted(vocabulary, key=vocabulary.__getitem__)
        for at in range(1, len(token))
        if token[:at] in vocabulary and token[at:] in vocabulary
    ]
    tokenizer = Tokenizer(models.BPE({**vocabulary, **special}, merges, ignore_merges=True))
    # In Oniguruma, a `+` after braces repeats them. tiktoken's engine reads it as possessive, which changes no match.
    split = pre_tokenizers.Split(Regex(pattern.replace("{1,3}+", "{1,3}").replace("+$", r"+\z")), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([AddedToken(text, normalized=False) for text in special])
    return tokenizer
