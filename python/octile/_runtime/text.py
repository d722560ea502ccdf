"""Puts values into messages: one line, which is safe to show on a terminal."""


def printable(value: object) -> str:
    """Spells out control characters, line ends and a name's undecodable bytes, as `repr` does."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in str(value))


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
