"""DeepGEMM's releases give the first argument of a setter or a helper different names."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

_Result = TypeVar("_Result")


def also_named(keyword: str) -> Callable[[Callable[..., _Result]], Callable[..., _Result]]:
    def decorate(function: Callable[..., _Result]) -> Callable[..., _Result]:
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> _Result:
            if keyword in kwargs and not args:
                args = (kwargs.pop(keyword),)
            return function(*args, **kwargs)

        return call

    return decorate
