"""Which pages of the KV cache are in use, and which hold a prefix that another sequence can start from."""

import hashlib
from array import array
from collections import Counter
from collections.abc import Sequence

# Of pages that nobody uses, how many tokens' worth are kept for their prefixes before fresh memory is spared.
_IDLE_TOKENS = 4096


class PagePool:
    def __init__(self, pages: int, page_size: int) -> None:
        self.pages, self.page_size = pages, page_size
        self._users: Counter[int] = Counter()
        self._blank: list[int] = []  # given back, with nothing worth keeping
        self._idle: dict[int, None] = {}  # given back, with a prefix; the oldest first
        self._page_with: dict[bytes, int] = {}
        self._prefix_in: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return self.pages - len(self._users)

    def take(self) -> int:
        """Needs a free page."""
        touched = len(self._users) + len(self._blank) + len(self._idle)
        if self._blank:
            page = self._blank.pop()
        elif touched < self.pages and len(self._idle) * self.page_size <= _IDLE_TOKENS:
            page = touched
        else:
            page = next(iter(self._idle))
            del self._idle[page], self._page_with[self._prefix_in.pop(page)]
        self._users[page] = 1
        return page

    def share(self, prefix: bytes) -> int | None:
        """Take the page that ends this prefix, if there is one."""
        if (page := self._page_with.get(prefix)) is not None:
            self._idle.pop(page, None)
            self._users[page] += 1
        return page

    def publish(self, page: int, prefix: bytes) -> None:
        if prefix not in self._page_with:
            self._page_with[prefix], self._prefix_in[page] = page, prefix

    def give_back(self, pages: Sequence[int]) -> None:
        for page in reversed(pages):  # so that a sequence's start, which others are likeliest to share, goes last
            self._users[page] -= 1
            if not self._users[page]:
                del self._users[page]
                if page in self._prefix_in:
                    self._idle[page] = None
                else:
                    self._blank.append(page)


def longer_prefix(prefix: bytes, tokens: Sequence[int]) -> bytes:
    """The name of a prefix with one more page of tokens."""
    return hashlib.blake2b(prefix + array("q", tokens).tobytes(), digest_size=16).digest()
