"""What long work writes down, so that it can resume."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


class Journal:
    """This one keeps nothing. `storage.checkpoints` has the one that does.

    Work is divided into *scopes*, such as a layer or one of its rounds. The long passes of a scope
    are numbered, and are dropped once its result is saved.
    """

    is_kept = False

    def load(self, name: str) -> Any:
        """None if there is no such entry."""

    def save(self, name: str, contents: Any) -> None:
        pass

    def offer(self, name: str, contents: Any) -> None:
        """Save soon, and in any case before the work stops. The contents must not change."""

    def discard(self, name: str) -> None:
        pass

    def close(self) -> None:
        """Save what was offered, and from then on neither save nor give anything."""

    def enter(self, scope: str) -> None:
        pass

    def next_pass(self) -> str:
        """The name for the entry of the scope's next long pass."""
        return ""

    @contextmanager
    def part(self) -> Iterator[str]:
        """Name the scope's next piece of work, whose own passes are numbered apart.

        So a resumed run may skip them. Entries whose names begin so last as long as the scope's.
        """
        yield ""

    def remembered(self, name: str, compute: Callable[[], Any]) -> Any:
        if (contents := self.load(name)) is None:
            self.enter(name)
            self.save(name, contents := compute())
        self.enter(f"after-{name}")
        return contents


class Aside(Journal):
    """Keeps a lesser fit's entries in another journal, under a prefix. Its passes begin again."""

    def __init__(self, journal: Journal, prefix: str) -> None:
        self._journal, self._prefix = journal, prefix

    def load(self, name: str) -> Any:
        return self._journal.load(self._prefix + name) if name else None

    def save(self, name: str, contents: Any) -> None:
        if name:
            self._journal.save(self._prefix + name, contents)

    def offer(self, name: str, contents: Any) -> None:
        if name:
            self._journal.offer(self._prefix + name, contents)

    def close(self) -> None:
        self._journal.close()
