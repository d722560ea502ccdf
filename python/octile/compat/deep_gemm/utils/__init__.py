"""`deep_gemm.utils`."""

from octile.compat.deep_gemm._missing_names import forwarder
from octile.compat.deep_gemm.utils import layout, math
from octile.compat.deep_gemm.utils.layout import *  # noqa: F403
from octile.compat.deep_gemm.utils.math import *  # noqa: F403

__all__ = [*layout.__all__, *math.__all__]
__getattr__ = forwarder(globals())
