"""DeepGEMM's process-wide settings. Each is also passed on to a real DeepGEMM."""

import dataclasses
import os

import torch

from octile._operands import BLOCK
from octile.compat.deep_gemm._fallback import pass_on

_SMS_WITHOUT_A_GPU = 132


@dataclasses.dataclass(slots=True)
class Settings:
    batch_invariant: bool
    num_sms: int | None = None
    pdl: bool = True
    alignment: int = BLOCK
    compile_mode: int = 0
    tc_util: int = 100


settings = Settings(batch_invariant=os.environ.get("OCTILE_BATCH_INVARIANT") != "0")


def set_num_sms(num_sms: int) -> None:
    """Limits the SMs that products occupy. 0 lifts the limit."""
    if num_sms < 0:
        raise ValueError(f"set_num_sms: num_sms is {num_sms}; it must be positive, or 0 for all")
    pass_on("set_num_sms", num_sms)
    settings.num_sms = num_sms or None


def get_num_sms() -> int:
    if settings.num_sms is not None:
        return settings.num_sms
    if not torch.cuda.is_available():
        return _SMS_WITHOUT_A_GPU
    return int(torch.cuda.get_device_properties().multi_processor_count)


def set_pdl(enable: bool) -> None:
    """Lets a product start while the stream's previous kernel is finishing."""
    pass_on("set_pdl", enable)
    settings.pdl = bool(enable)


def get_pdl() -> bool:
    return settings.pdl


def set_mk_alignment_for_contiguous_layout(alignment: int) -> None:
    """Says on which multiple of rows the groups of a contiguous layout start."""
    if alignment < 1:
        raise ValueError(
            f"set_mk_alignment_for_contiguous_layout: alignment is {alignment}; it must be positive"
        )
    pass_on("set_mk_alignment_for_contiguous_layout", alignment)
    settings.alignment = alignment


def get_mk_alignment_for_contiguous_layout() -> int:
    return settings.alignment


def get_theoretical_mk_alignment_for_contiguous_layout(expected_m: int | None = None) -> int:
    """Any alignment would do, but vLLM also takes this for its quantization block."""
    return BLOCK


def set_compile_mode(mode: int) -> None:
    """With 1, as in SGLang's warm-up, products return at once and write nothing."""
    pass_on("set_compile_mode", mode)
    settings.compile_mode = mode


def get_compile_mode() -> int:
    return settings.compile_mode


def set_tc_util(percent: int) -> None:
    """Has no effect on Octile's products."""
    if not 0 <= percent <= 100:
        raise ValueError(f"set_tc_util: percent is {percent}; it must be 0 to 100")
    pass_on("set_tc_util", percent)
    settings.tc_util = percent or 100


def get_tc_util() -> int:
    return settings.tc_util


def set_ignore_compile_dims(ignore: bool) -> None:
    """Has no effect on Octile's products."""
    pass_on("set_ignore_compile_dims", ignore)


def set_block_size_multiple_of(multiple: int | tuple[int, int]) -> None:
    """Has no effect on Octile's products."""
    pass_on("set_block_size_multiple_of", multiple)
