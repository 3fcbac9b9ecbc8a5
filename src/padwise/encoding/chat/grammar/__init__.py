"""The sequences that a chat template can write, and how a given sequence differs from the nearest of them.

`learning` renders small chats and builds a `graph` from them. `lexer` reads ids as that graph's atoms, and `alignment`
finds the path through it that takes the fewest edits.
"""
