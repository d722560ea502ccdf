"""A call whose tensors are places in a Memory, and the ways to run it on a device."""

import contextlib
import functools

import torch

from cases.memory import Place
from cases.plans import run_under_drawn_plan
from octile._runtime import planner


class Case:
    def __init__(self, memory, function, **arguments):
        self.memory, self.function, self.arguments = memory, function, arguments
        self.image = memory.image()
        self.title = ""  # says how to make this case again
        self.plan = None  # the planner's own, unless it is set or drawn
        self.plan_draw = None

    def bound(self, tensor_at):
        """The call, with `tensor_at(place)` for each place."""

        def bind(value):
            if isinstance(value, Place):
                return tensor_at(value)
            return type(value)(map(bind, value)) if type(value) in (tuple, list) else value

        arguments = {name: bind(value) for name, value in self.arguments.items()}
        return functools.partial(self.function, **arguments)

    def bound_to(self, memory):
        return self.bound(lambda place: place.within(memory))

    def replacing(self, place, tensor, memory):
        """As `bound_to`, but with `tensor` in one place."""
        return self.bound(lambda other: tensor if other is place else other.within(memory))

    def forcing_plan(self):
        return contextlib.nullcontext() if self.plan is None else planner.forced(self.plan)

    def launch(self, call):
        if self.plan_draw is not None:
            run_under_drawn_plan(self, call)
            return
        with self.forcing_plan():
            call()

    def __str__(self):
        arguments = ", ".join(f"{name}={value}" for name, value in self.arguments.items())
        plan = "the planner's plan" if self.plan is None else f"{self.plan}: {self.plan!r}"
        return f"{self.title}\n{self.function.__name__}({arguments})\nunder {plan}"


def run_together(cases, device):
    """Waits for the device only to copy all the cases there, and to copy them back."""
    sizes = [len(case.image) for case in cases]
    memory = torch.cat([case.image for case in cases]).to(device)
    for case, own in zip(cases, memory.split(sizes), strict=True):
        with _naming(case):
            case.launch(case.bound_to(own))
    failures = []
    for case, after in zip(cases, memory.cpu().split(sizes), strict=True):
        try:
            case.memory.check(case.image, after)
        except AssertionError as error:
            failures.append(f"{error}\n{case}")
    if failures:
        raise AssertionError("\n\n".join(failures))


def run_apart(case, device):
    """Gives each tensor an allocation that ends where it does, for a sanitizer to watch."""
    pieces = [(at.bytes, case.image[at.bytes].to(device, copy=True)) for at in case.memory.places]
    by_start = {span.start: piece for span, piece in pieces}
    with _naming(case):
        case.launch(case.bound(lambda place: place.view(by_start[place.bytes.start])))
        after = case.image.clone()
        for span, piece in pieces:
            after[span] = piece.cpu()
        case.memory.check(case.image, after)


@contextlib.contextmanager
def _naming(case):
    try:
        yield
    except Exception as error:
        raise AssertionError(f"{error}\n{case}") from error
