"""A kernel that is as awkward a predecessor as dependent launch allows.

It is written in PTX and given to the driver, so that the tests need no compiler.
"""

import ctypes
import functools

import torch

PTX = b"""
.version 8.0
.target sm_90
.address_size 64
.entry late_copy(.param .u64 to, .param .u64 from, .param .u64 bytes) {
  .reg .u64 %to, %from, %bytes, %at, %address, %word, %now, %deadline;
  .reg .u32 %thread;
  .reg .pred %done;
  griddepcontrol.launch_dependents;
  mov.u64 %deadline, %globaltimer;
  add.u64 %deadline, %deadline, 10000000;
wait:
  mov.u64 %now, %globaltimer;
  setp.ge.u64 %done, %now, %deadline;
  @!%done bra wait;
  ld.param.u64 %to, [to];
  ld.param.u64 %from, [from];
  ld.param.u64 %bytes, [bytes];
  mov.u32 %thread, %tid.x;
  mul.wide.u32 %at, %thread, 8;
copy:
  setp.ge.u64 %done, %at, %bytes;
  @%done ret;
  add.u64 %address, %from, %at;
  ld.u64 %word, [%address];
  add.u64 %address, %to, %at;
  st.u64 [%address], %word;
  add.u64 %at, %at, 2048;
  bra copy;
}
"""
THREADS = 256  # of 8 bytes each, which makes the step above


def _call_driver(function, *arguments):
    status = getattr(ctypes.CDLL("libcuda.so.1"), function)(*arguments)
    assert status == 0, f"{function} failed with driver error {status}"


@functools.cache
def _kernel():
    module, kernel = ctypes.c_void_p(), ctypes.c_void_p()
    _call_driver("cuModuleLoadData", ctypes.byref(module), PTX)
    _call_driver("cuModuleGetFunction", ctypes.byref(kernel), module, b"late_copy")
    return kernel


def copy_late(target, source):
    """Lets the current stream's next kernel start at once, and only copies 10 ms later."""
    values = [ctypes.c_uint64(v) for v in (target.data_ptr(), source.data_ptr(), source.nbytes)]
    parameters = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
    stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
    _call_driver("cuLaunchKernel", _kernel(), 1, 1, 1, THREADS, 1, 1, 0, stream, parameters, None)
