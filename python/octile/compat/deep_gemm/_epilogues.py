"""`deep_gemm.epilogue`, where no real DeepGEMM has one. `kind` is DeepGEMM's number for each."""


class Identity:
    """Leaves the product as it is."""

    kind = 1


class Alpha:
    """Multiplies the product, but not `c`, by `alpha`."""

    kind = 2

    def __init__(self, alpha: float) -> None:
        self.alpha = float(alpha)
