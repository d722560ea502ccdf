"""`deep_gemm.testing`. It is a package so that a real DeepGEMM's submodules can be imported."""

from torch import Tensor

from octile.compat.deep_gemm._missing_names import forwarder

__all__ = ["calc_diff"]
__getattr__ = forwarder(globals())


def calc_diff(x: Tensor, y: Tensor) -> Tensor | float:
    """The squared distance over the summed squared lengths: 0 if equal, 2 if opposite."""
    x, y = x.double(), y.double()
    lengths = x.square().sum() + y.square().sum()
    return 0.0 if lengths == 0 else (x - y).square().sum() / lengths
