"""A file that a command writes. It holds what it held before, or the whole of the new contents."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

from octile._cli.common import CommandError


class OutputFile:
    """Making one shows that it can be written, so that no work is done in vain."""

    def __init__(self, option: str, path: Path) -> None:
        self._description = f"{option} {path}"
        with self._explaining_failure():
            if path.is_dir():
                raise CommandError(f"{self._description} is a folder; name a file")
            if path.exists() and not os.access(path, os.W_OK):
                raise CommandError(f"{self._description} is read-only; name another file")
            # A pipe or a device, such as /dev/stdout, cannot be replaced.
            self.is_stream = path.exists() and not path.is_file()
            self.path = path if self.is_stream else Path(os.path.realpath(path))
            if not self.is_stream:
                with self._temporary():
                    pass

    def write(self, contents: bytes) -> None:
        with self._explaining_failure():
            if self.is_stream:
                self.path.write_bytes(contents)
                return
            with self._temporary() as temporary:
                with temporary.open("wb") as file:
                    file.write(contents)
                    file.flush()
                    os.fsync(file.fileno())
                if self.path.exists():
                    shutil.copymode(self.path, temporary)
                temporary.replace(self.path)

    @contextlib.contextmanager
    def _temporary(self) -> Iterator[Path]:
        # Not `tempfile`, whose files only their owner may read.
        temporary = self.path.with_name(f".octile-{secrets.token_hex(8)}.tmp")
        temporary.touch(exist_ok=False)
        try:
            yield temporary
        finally:
            temporary.unlink(missing_ok=True)

    @contextlib.contextmanager
    def _explaining_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise CommandError(
                f"{self._description} cannot be written: {error.strerror}; name another file"
            ) from None
