"""Classes of characters as llama.cpp draws them, in the syntax of the regular expressions of `tokenizers`."""

import re


def code_points(ranges: str) -> str:
    """Build a character class from hexadecimal code points and ranges such as "41-5A 5F"."""
    return "[" + re.sub(r"(\w+) ?", r"\\x{\1}", ranges) + "]"


def literally(text: str) -> str:
    return "".join(rf"\x{{{ord(character):X}}}" for character in text)


# llama.cpp's tables are those of Unicode 15.1, so what Unicode 16 added is in no category there.
_UNICODE_16 = code_points(
    "897 1B4E-1B4F 1B7F 1C89-1C8A 2427-2429 31E4-31E5 A7CB-A7CD A7DA-A7DC 105C0-105F3 10D40-10D8F 10EC2-10EC4 10EFC "
    "11380-113E2 116D0-116E3 11BC0-11BF9 11F5A 13460-143FA 16100-16139 16D40-16D79 18CFF 1CC00-1CEB3 1E5D0-1E5FF "
    "1F8B2-1F8C1 1FA89 1FA8F 1FABE 1FAC6 1FADC 1FADF 1FAE9 1FBCB-1FBEF"
)
LETTER, MARK, NUMBER, PUNCTUATION, SYMBOL = (rf"[\p{{{category}}}&&[^{_UNICODE_16}]]" for category in "LMNPS")
ASCII_PUNCTUATION = r"[!-/:-@\[-`{-~]"  # with the symbols
