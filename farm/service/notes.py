"""What the master tells the user as it goes."""

from collections import Counter
from collections.abc import Callable
from functools import partial

from .background import NOTES, Background


class Notes:
    """For any thread."""

    def __init__(self, show: Callable[[str], object], background: Background) -> None:
        self._show, self._background = show, background
        self.topics: Counter[str] = Counter()

    def say(self, text: str) -> None:
        self._background.run(NOTES, partial(self._show, text))

    def say_once(self, topic: str, text: str) -> None:
        """Later ones of this topic are only counted."""
        self.topics[topic] += 1
        if self.topics[topic] == 1:
            self.say(text)
