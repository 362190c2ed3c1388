"""The interface through which long work saves its progress, so that it can resume."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


class Journal:
    """A store of named progress entries. This base class saves nothing; `Checkpoint` saves them.

    Work is divided into *scopes*, such as a layer or one round of its training. The long passes of
    a scope are numbered, and their entries are deleted once the scope's result is saved.
    """

    is_kept = False

    def load(self, name: str) -> Any:
        """Return the contents saved under `name`, or None if there is no such entry."""

    def save(self, name: str, contents: object) -> None:
        pass

    def offer(self, name: str, contents: object) -> None:
        """Save an entry soon, at the latest when the work stops. Do not modify `contents`."""

    def discard(self, name: str) -> None:
        pass

    def close(self) -> None:
        """Write any pending entries, and make all later saves and loads do nothing."""

    def enter(self, scope: str) -> None:
        pass

    def next_pass(self) -> str:
        """Return the entry name under which the next long pass over the data saves progress."""
        return ""

    @contextmanager
    def part(self) -> Iterator[str]:
        """Open a nested scope for a piece of work, and yield the prefix for its entry names.

        Passes inside the block are numbered separately, so a resumed run may skip them. Entries
        with the prefix are deleted together with those of the enclosing scope.
        """
        yield ""

    def remembered(self, name: str, compute: Callable[[], object]) -> Any:
        if (contents := self.load(name)) is None:
            self.enter(name)
            contents = compute()
            self.save(name, contents)
        self.enter(f"after-{name}")
        return contents


class PrefixedJournal(Journal):
    """A view of a journal that prefixes every entry name, for use by an auxiliary fit.

    Partly finished passes over the data are not saved, so they restart on resuming.
    """

    def __init__(self, journal: Journal, prefix: str) -> None:
        self._journal, self._prefix = journal, prefix

    def load(self, name: str) -> Any:
        return self._journal.load(self._prefix + name) if name else None

    def save(self, name: str, contents: object) -> None:
        if name:
            self._journal.save(self._prefix + name, contents)

    def offer(self, name: str, contents: object) -> None:
        if name:
            self._journal.offer(self._prefix + name, contents)

    def close(self) -> None:
        self._journal.close()
