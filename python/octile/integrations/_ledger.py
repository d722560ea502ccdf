"""Counts what Octile takes from an engine while a model loads, for one line in the log."""

import collections

import octile

LINEAR, EXPERTS = "linear layers", "expert layers"


class Ledger:
    def __init__(self, engine: str) -> None:
        self._engine = engine
        self._taken: collections.Counter[str] = collections.Counter()
        self._left: dict[str, None] = {}

    def take(self, kind: str, layers: int = 1) -> None:
        self._taken[kind] += layers

    def leave(self, kind: str, reason: str) -> None:
        self._left[f"{kind} ({reason})"] = None

    def close(self) -> str | None:
        """The line, unless the model has nothing like block FP8. The count then starts again."""
        taken = ", ".join(f"{kind}: {count}" for kind, count in self._taken.items() if count)
        left = ", ".join(self._left)
        self._taken.clear()
        self._left.clear()
        if not taken and not left:
            return None
        line = f"Octile {octile.__version__} serves {taken or 'nothing'}."
        return f"{line} {self._engine} keeps {left}." if left else line
