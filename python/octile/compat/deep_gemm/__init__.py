"""DeepGEMM's FP8 interface for Hopper. docs/deepgemm.md lists the differences."""

import sys as _sys

from octile.compat.deep_gemm import _dense, _k_grouped, _m_grouped, _missing_names, testing, utils
from octile.compat.deep_gemm._earlier import (
    gemm_fp8_fp8_bf16_nt,
    k_grouped_wgrad_gemm_fp8_fp8_fp32_nt,
    m_grouped_gemm_fp8_fp8_bf16_nt_contiguous,
    m_grouped_gemm_fp8_fp8_bf16_nt_masked,
    wgrad_gemm_fp8_fp8_fp32_nt,
)
from octile.compat.deep_gemm._scale_layout import transform_sf_into_required_layout
from octile.compat.deep_gemm._serving import serving as _serving
from octile.compat.deep_gemm._serving import spelled as _spelled
from octile.compat.deep_gemm._settings import (
    get_compile_mode,
    get_deterministic_algorithms,
    get_num_sms,
    get_pdl,
    get_tc_util,
    set_block_size_multiple_of,
    set_compile_mode,
    set_ignore_compile_dims,
    set_num_sms,
    set_pdl,
    set_tc_util,
    use_deterministic_algorithms,
)
from octile.compat.deep_gemm.utils.layout import *  # noqa: F403
from octile.compat.deep_gemm.utils.math import *  # noqa: F403

fp8_gemm_nt, fp8_fp4_gemm_nt = _spelled(
    _dense.Dense("nt").product, "fp8_gemm_nt", "fp8_fp4_gemm_nt"
)
fp8_gemm_nn, fp8_fp4_gemm_nn = _spelled(
    _dense.Dense("nn").product, "fp8_gemm_nn", "fp8_fp4_gemm_nn"
)
fp8_gemm_tn, fp8_fp4_gemm_tn = _spelled(
    _dense.Dense("tn").product, "fp8_gemm_tn", "fp8_fp4_gemm_tn"
)
fp8_gemm_tt, fp8_fp4_gemm_tt = _spelled(
    _dense.Dense("tt").product, "fp8_gemm_tt", "fp8_fp4_gemm_tt"
)
fp8_gemm_nt_skip_head_mid = _serving(_dense.fp8_gemm_nt_skip_head_mid)
fp8_einsum = _serving(_dense.fp8_einsum)
m_grouped_fp8_gemm_nt_contiguous, m_grouped_fp8_fp4_gemm_nt_contiguous = _spelled(
    _m_grouped.nt_contiguous,
    "m_grouped_fp8_gemm_nt_contiguous",
    "m_grouped_fp8_fp4_gemm_nt_contiguous",
)
m_grouped_fp8_gemm_nn_contiguous, m_grouped_fp8_fp4_gemm_nn_contiguous = _spelled(
    _m_grouped.nn_contiguous,
    "m_grouped_fp8_gemm_nn_contiguous",
    "m_grouped_fp8_fp4_gemm_nn_contiguous",
)
m_grouped_fp8_gemm_nt_masked, m_grouped_fp8_fp4_gemm_nt_masked, fp8_m_grouped_gemm_nt_masked = (
    _spelled(
        _m_grouped.nt_masked,
        "m_grouped_fp8_gemm_nt_masked",
        "m_grouped_fp8_fp4_gemm_nt_masked",
        "fp8_m_grouped_gemm_nt_masked",
    )
)
k_grouped_fp8_gemm_nt_contiguous = _serving(
    _k_grouped.KGrouped("nt").product, "k_grouped_fp8_gemm_nt_contiguous"
)
k_grouped_fp8_gemm_tn_contiguous = _serving(
    _k_grouped.KGrouped("tn").product, "k_grouped_fp8_gemm_tn_contiguous"
)

__all__ = [
    "fp8_einsum",
    "fp8_fp4_gemm_nn",
    "fp8_fp4_gemm_nt",
    "fp8_fp4_gemm_tn",
    "fp8_fp4_gemm_tt",
    "fp8_gemm_nn",
    "fp8_gemm_nt",
    "fp8_gemm_nt_skip_head_mid",
    "fp8_gemm_tn",
    "fp8_gemm_tt",
    "fp8_m_grouped_gemm_nt_masked",
    "gemm_fp8_fp8_bf16_nt",
    "get_compile_mode",
    "get_deterministic_algorithms",
    "get_num_sms",
    "get_pdl",
    "get_tc_util",
    "k_grouped_fp8_gemm_nt_contiguous",
    "k_grouped_fp8_gemm_tn_contiguous",
    "k_grouped_wgrad_gemm_fp8_fp8_fp32_nt",
    "m_grouped_fp8_fp4_gemm_nn_contiguous",
    "m_grouped_fp8_fp4_gemm_nt_contiguous",
    "m_grouped_fp8_fp4_gemm_nt_masked",
    "m_grouped_fp8_gemm_nn_contiguous",
    "m_grouped_fp8_gemm_nt_contiguous",
    "m_grouped_fp8_gemm_nt_masked",
    "m_grouped_gemm_fp8_fp8_bf16_nt_contiguous",
    "m_grouped_gemm_fp8_fp8_bf16_nt_masked",
    "set_block_size_multiple_of",
    "set_compile_mode",
    "set_ignore_compile_dims",
    "set_num_sms",
    "set_pdl",
    "set_tc_util",
    "testing",
    "transform_sf_into_required_layout",
    "use_deterministic_algorithms",
    "utils",
    "wgrad_gemm_fp8_fp8_fp32_nt",
]
__all__ += utils.__all__
__getattr__ = _missing_names.forwarder(globals())
_missing_names.open_to_real(_sys.modules[__name__], testing, utils, utils.layout, utils.math)
