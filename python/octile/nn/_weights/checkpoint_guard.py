"""Keeps `torch.distributed.checkpoint` from loading e4m3 data as if they were the weights.

It reads only the keys that it is asked for, and casts what it reads. So a master weight would get
values of up to 448, and no scales. A layer is not told of that load, so the reader is wrapped.
"""

import functools
import sys
from typing import Any

from octile.nn._weights.format import E4M3
from octile.nn._weights.stored import SCALES


def guard_checkpoint_reads() -> None:
    """Importing that package takes seconds, and whoever is about to load has done it."""
    if files := sys.modules.get("torch.distributed.checkpoint.filesystem"):
        _guard(files.FileSystemReader)


@functools.cache
def _guard(reader_class: Any) -> None:
    original = reader_class.read_data

    @functools.wraps(original)
    def read_data(reader: Any, plan: Any, planner: Any) -> Any:
        stored = {index.fqn for index in reader.storage_data}
        unread = stored - {item.storage_index.fqn for item in plan.items}
        for item in plan.items:
            key = item.storage_index.fqn
            if key + SCALES in unread and planner.resolve_tensor(item).dtype != E4M3:
                raise ValueError(
                    f"the checkpoint has {key} in FP8, and it would be loaded without its scales; "
                    "load it after octile.convert(model), and then convert with trainable=True"
                )
        return original(reader, plan, planner)

    reader_class.read_data = read_data
