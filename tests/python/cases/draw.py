"""Every choice that goes into a case."""

import math
import random

import numpy as np
import torch


class Draw:
    """The same seed makes the same choices. Of any options, the first is the plainest."""

    def __init__(self, seed, **fixed):
        self._fixed, self.never_asked = fixed, set(fixed)
        self._choices = random.Random(seed)
        self._numbers = np.random.default_rng(seed)

    def option(self, name, drawn):
        """`drawn`, unless the choice of this name was fixed."""
        self.never_asked.discard(name)
        return self._fixed.get(name, drawn)

    def fix(self, **fixed):
        self._fixed = {**fixed, **self._fixed}

    def chance(self, probability):
        return self._choices.random() < probability

    def pick(self, *options):
        return self._choices.choice(options)

    def between(self, low, high):
        return self._choices.randint(low, high)

    def shuffled(self, items):
        return self._choices.sample(list(items), len(items))

    def size(self, most):
        """Small as often as large, and often on the edge of a tile or next to it."""
        if self.chance(0.008):
            return 0
        if self.chance(0.2):
            return int((most + 1) ** self._choices.random())
        size = 1 + int(most * self._choices.random() ** 2)
        unit = self.pick(1, 8, 16, 16, 64, 128, 128)
        return min(math.ceil(size / unit) * unit + self.pick(0, 0, 0, 0, -1, 1), most)

    def integers(self, low, high, *shape, dtype=np.int8):
        return torch.from_numpy(self._numbers.integers(low, high, shape, dtype, endpoint=True))

    def normal(self, *shape):
        return torch.from_numpy(self._numbers.standard_normal(shape, np.float32))

    def scales(self, *shape):
        """Powers of two, so that sums of small integers are exact in any order."""
        scales = (1 << self.integers(0, 4, *shape)).float() / 4
        factors = torch.tensor(self.option("scale_factors", [1.0]))  # in turn along K
        return scales * factors[torch.arange(shape[-1]) % len(factors)]


class PlainDraw(Draw):
    """Takes the plainest of all options. Only the tensors' values and the routing are random."""

    def chance(self, probability):
        return False

    def pick(self, *options):
        return options[0]


class InexactDraw(PlainDraw):
    """Its sums have no exact answer, so their bits show the order in which they were added."""

    def scales(self, *shape):
        return super().scales(*shape) * (self.normal(*shape) / 8).exp()
