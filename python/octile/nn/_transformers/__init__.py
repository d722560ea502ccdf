"""Loading and saving transformers' models. Only this package's modules import transformers."""

OLDEST = (5, 17)


def is_supported(version: str) -> bool:
    return tuple(map(int, version.split(".")[:2])) >= OLDEST


def unsupported(call: str, version: str) -> ImportError:
    return ImportError(
        f"{call}: transformers is version {version}, but {OLDEST[0]}.{OLDEST[1]} or newer is "
        "needed; pip install --upgrade transformers"
    )
