"""What the tests need of CUDA's driver: awkward neighbours under dependent launch, and streams that
have a part of the GPU. The kernel is written in PTX, so that the tests need no compiler."""

import ctypes
import functools

import torch
from cuda.bindings import driver

PTX = b"""
.version 8.0
.target sm_90
.address_size 64
.entry copy(.param .u64 to, .param .u64 from, .param .u64 bytes, .param .u64 delay) {
  .reg .u64 %to, %from, %bytes, %at, %address, %word, %now, %deadline;
  .reg .u32 %thread;
  .reg .pred %done;
  griddepcontrol.launch_dependents;
  mov.u64 %now, %globaltimer;
  ld.param.u64 %deadline, [delay];
  add.u64 %deadline, %deadline, %now;
wait:
  mov.u64 %now, %globaltimer;
  setp.ge.u64 %done, %now, %deadline;
  @!%done bra wait;
  ld.param.u64 %to, [to];
  ld.param.u64 %from, [from];
  ld.param.u64 %bytes, [bytes];
  mov.u32 %thread, %tid.x;
  mul.wide.u32 %at, %thread, 8;
next:
  setp.ge.u64 %done, %at, %bytes;
  @%done ret;
  add.u64 %address, %from, %at;
  ld.u64 %word, [%address];
  add.u64 %address, %to, %at;
  st.u64 [%address], %word;
  add.u64 %at, %at, 2048;
  bra next;
}
"""
THREADS = 256  # of 8 bytes each, which makes the step above


def _call(function, *arguments):
    status, *results = function(*arguments)
    assert status == driver.CUresult.CUDA_SUCCESS, f"{function.__name__} gave {status!r}"
    return results


@functools.cache
def _kernel():
    [module] = _call(driver.cuModuleLoadData, PTX + b"\0")
    return _call(driver.cuModuleGetFunction, module, b"copy")[0]


def _copy(target, source, delay_ns, starts_early):
    early = driver.CUlaunchAttribute()
    early.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    early.value.programmaticStreamSerializationAllowed = int(starts_early)
    config = driver.CUlaunchConfig()
    config.gridDimX = config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
    config.blockDimX, config.attrs, config.numAttrs = THREADS, [early], 1
    config.hStream = driver.CUstream(torch.cuda.current_stream().cuda_stream)
    values = (target.data_ptr(), source.data_ptr(), source.nbytes, delay_ns)
    _call(driver.cuLaunchKernelEx, config, _kernel(), (values, (ctypes.c_uint64,) * 4), 0)


def copy_late(target, source):
    """Lets the current stream's next kernel start at once, and only copies 10 ms later."""
    _copy(target, source, 10_000_000, starts_early=False)


def copy_early(target, source):
    """Copies as soon as the current stream's previous kernel lets it start."""
    _copy(target, source, 0, starts_early=True)


def green_stream(sms, is_fine_grained):
    """A stream in a green context of at least this many SMs of GPU 0."""
    [device] = _call(driver.cuDeviceGet, 0)
    [whole] = _call(
        driver.cuDeviceGetDevResource, device, driver.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM
    )
    ignore_coscheduling = int(is_fine_grained)
    parts, *_ = _call(driver.cuDevSmResourceSplitByCount, 1, whole, ignore_coscheduling, sms)
    [description] = _call(driver.cuDevResourceGenerateDesc, parts[:1], 1)
    flags = driver.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM
    [context] = _call(driver.cuGreenCtxCreate, description, device, flags)
    non_blocking = driver.CUstream_flags.CU_STREAM_NON_BLOCKING
    [stream] = _call(driver.cuGreenCtxStreamCreate, context, non_blocking, 0)
    # It is never destroyed, since torch's allocator remembers the streams that it has seen.
    return torch.cuda.ExternalStream(int(stream))
