"""The size of a piece of work, in the bytes of a body that would take as long to read."""

TINY = 2**9  # less work than handing it to a thread
SMALL = 2**13
LARGE = 2**18


class Larger(Exception):
    """The work has proved larger than its body. It is given up, to be done where work of this size belongs."""

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self.size = size
