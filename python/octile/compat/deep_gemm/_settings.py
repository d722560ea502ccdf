"""DeepGEMM's process-wide settings. Each is also passed on to a real DeepGEMM."""

import dataclasses
import os

import torch

from octile._operands import BLOCK
from octile._runtime.visibility import is_compiling
from octile.compat.deep_gemm._fallback import constant_when_compiled, pass_on, real_function
from octile.compat.deep_gemm._keywords import also_named
from octile.compat.deep_gemm._serving import Unserved, foreign_gpus, serving

_SMS_WITHOUT_A_GPU = 132
_MOST_SMS = 2**16 - 1
_ALWAYS_BATCH_INVARIANT = os.environ.get("OCTILE_BATCH_INVARIANT") != "0"


@dataclasses.dataclass(slots=True)
class Settings:
    batch_invariant: bool = _ALWAYS_BATCH_INVARIANT
    deterministic: bool = False
    num_sms: int = 0
    pdl: bool = True
    pdl_is_set: bool = False
    alignment: int = BLOCK
    compile_mode: bool = False
    tc_util: int = 100
    packed: int = 0
    """All that products need, as one argument. src/ffi/deep_gemm.cpp unpacks it."""
    were_set_in_a_graph: bool = False
    """torch.compile makes such a change only after the graph, so its products must carry it."""

    def pack(self) -> None:
        flags = int(self.pdl) + 2 * int(self.batch_invariant) + 4 * int(self.compile_mode)
        self.packed = flags + 8 * (self.num_sms + (_MOST_SMS + 1) * self.alignment)
        self.were_set_in_a_graph = is_compiling()


settings = Settings()
settings.pack()


def _check_range(label: str, value: int, least: int, most: int = 2**31 - 1) -> None:
    if not hasattr(value, "__index__") or not least <= value <= most:
        raise ValueError(f"{label} is {value!r}; it must be an integer from {least} to {most}")


@constant_when_compiled
def _all_sms() -> int:
    if not torch.cuda.is_available():
        return _SMS_WITHOUT_A_GPU
    return int(torch.cuda.get_device_properties().multi_processor_count)


def set_num_sms(new_num_sms: int) -> None:
    """Limits the SMs that products occupy. 0 lifts the limit."""
    _check_range("set_num_sms: new_num_sms", new_num_sms, 0, _MOST_SMS)
    pass_on("set_num_sms", new_num_sms or _all_sms())  # the newest DeepGEMM refuses 0
    settings.num_sms = int(new_num_sms)
    settings.pack()


def get_num_sms() -> int:
    return settings.num_sms or _all_sms()


@also_named("new_enable_pdl")
def set_pdl(enable: bool) -> None:
    """Lets a kernel start while the stream's previous kernel is finishing."""
    pass_on("set_pdl", bool(enable))
    settings.pdl, settings.pdl_is_set = bool(enable), True
    settings.pack()


@constant_when_compiled
def _initial_pdl() -> bool:
    real = real_function(("get_pdl",))
    return real is None or bool(real())


def get_pdl() -> bool:
    # DeepGEMM's default is off. A program that saves and restores it must not turn that on.
    return settings.pdl if settings.pdl_is_set else _initial_pdl()


@also_named("enabled")
def use_deterministic_algorithms(enable: bool) -> None:
    """Octile's products always are. This also overrules `OCTILE_BATCH_INVARIANT=0`."""
    pass_on("use_deterministic_algorithms", bool(enable))
    settings.deterministic = bool(enable)
    settings.batch_invariant = bool(enable) or _ALWAYS_BATCH_INVARIANT
    settings.pack()


def get_deterministic_algorithms() -> bool:
    return settings.deterministic


@also_named("value")
def set_mk_alignment_for_contiguous_layout(new_value: int) -> None:
    """Says on which multiple of rows the groups of a contiguous layout start."""
    _check_range("set_mk_alignment_for_contiguous_layout: new_value", new_value, 1)
    pass_on("set_mk_alignment_for_contiguous_layout", new_value)
    settings.alignment = int(new_value)
    settings.pack()


def get_mk_alignment_for_contiguous_layout() -> int:
    return settings.alignment


@constant_when_compiled
def _real_one_runs_the_products() -> bool:
    # Before CUDA has started, asking would spoil it for forked processes.
    gpus = foreign_gpus() if torch.cuda.is_initialized() else {}
    if not gpus or torch.cuda.current_device() not in gpus:
        return False
    return real_function(("get_theoretical_mk_alignment_for_contiguous_layout",)) is not None


@serving
def get_theoretical_mk_alignment_for_contiguous_layout(
    expected_m: int | None = None, num_groups: int | None = None
) -> int:
    """Any alignment would do, but vLLM also takes this for its quantization block."""
    if _real_one_runs_the_products():
        raise Unserved("the current GPU is not a Hopper")
    return BLOCK


def set_compile_mode(new_compile_mode: int) -> None:
    """With 1, as in SGLang's warm-up, products check their arguments and write nothing."""
    _check_range("set_compile_mode: new_compile_mode", new_compile_mode, 0, 1)
    pass_on("set_compile_mode", new_compile_mode)
    settings.compile_mode = bool(new_compile_mode)
    settings.pack()


def get_compile_mode() -> int:
    return int(settings.compile_mode)


def set_tc_util(new_tc_util: int) -> None:
    """Has no effect on Octile's products."""
    _check_range("set_tc_util: new_tc_util", new_tc_util, 0, 100)
    pass_on("set_tc_util", new_tc_util)
    settings.tc_util = new_tc_util or 100


def get_tc_util() -> int:
    return settings.tc_util


@also_named("new_value")
def set_ignore_compile_dims(ignore: bool) -> None:
    """Has no effect on Octile's products."""
    pass_on("set_ignore_compile_dims", bool(ignore))


@also_named("new_value")
def set_block_size_multiple_of(value: int | tuple[int, int]) -> None:
    """Has no effect on Octile's products."""
    pass_on("set_block_size_multiple_of", value)
