"""Bad arguments get an error that names them, before anything is written."""

import pytest
import torch

import octile
from cases.operations import OPERATIONS, plain_case
from oracle import E4M3, product
from support import assert_same, int32, integers, per_block, per_row


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype)


def overlapping_out(a):
    return a[0].view(torch.bfloat16)[:, :40]


BAD_GEMM = {
    "a has dtype bfloat16; it must be float8_e4m3fn": lambda a, b: {"a": (empty(6, 384), a[1])},
    "b has dtype float8_e5m2": lambda a, b: {"b": empty(40, 384, dtype=torch.float8_e5m2)},
    "a has a dtype that no operation takes": lambda a, b: {"a": empty(6, 384, dtype=torch.bool)},
    "out has dtype float64": lambda a, b: {"out": empty(6, 40, dtype=torch.float64)},
    r"b has K = 40 but a has K = 384.*is it transposed": lambda a, b: {"b": b[0].T},
    r"b has shape \[384\]; it must be \[N, K\]": lambda a, b: {"b": b[0][0]},
    r"a has shape \[\]; it must be": lambda a, b: {"a": a[0][0, 0]},
    r"a must be \[2, M, K\]": lambda a, b: {"b": per_block(2, 40, 384)},
    "a has 9 dimensions": lambda a, b: {"a": a[0][(None,) * 7]},
    r"a's scales has shape \[3, 6\].*\[6, 3\] \(1x128\)": lambda a, b: {"a": (a[0], a[1].T)},
    r"a's scales has shape \[3\]": lambda a, b: {"a": (a[0], a[1][0])},
    "b's scales has dtype bfloat16": lambda a, b: {"b": (b[0], b[1].bfloat16())},
    "packed scales are not supported": lambda a, b: {"a": (a[0], a[1].int())},
    r"out has shape \[40, 6\]; it must be \[6, 40\]": lambda a, b: {"out": empty(40, 6)},
    "out overlaps itself": lambda a, b: {"out": empty(1, 40).expand(6, 40)},
    "out overlaps a;": lambda a, b: {"out": overlapping_out(a)},
    "out has dtype torch.bfloat16 but out_dtype is": lambda a, b: {"out_dtype": torch.float32},
    "there is no out to add to": lambda a, b: {"out": None, "accumulate": True},
    r"bias has shape \[6\]": lambda a, b: {"bias": empty(6)},
    "bias has dtype int32": lambda a, b: {"bias": empty(40, dtype=torch.int32)},
    r"out_scale has shape \[2\]": lambda a, b: {"out_scale": torch.ones(2)},
    "num_sms is 0": lambda a, b: {"num_sms": 0},
    "num_sms is -1": lambda a, b: {"num_sms": -1},
    "must fit in 32 bits": lambda a, b: {"num_sms": 2**40},
    r"left \+ right must divide N": lambda a, b: {"head_splits": (3, 1, 4)},
    r"it must be \(left, gap, right\)": lambda a, b: {"head_splits": (3, 1)},
    "must each number 0 to 1073741824": lambda a, b: {"a": a[0][:1].expand(2**30 + 1, 384)},
}


@pytest.mark.parametrize("message", BAD_GEMM)
def test_gemm(device, message):
    a, b = per_row(6, 384), per_block(40, 384)
    out = torch.full((6, 40), torch.nan, dtype=torch.bfloat16)
    with pytest.raises(ValueError, match=f"^gemm: .*{message}"):
        octile.gemm(**{"a": a, "b": b, "out": out, **BAD_GEMM[message](a, b)})
    assert out.isnan().all()
    assert_same(octile.gemm(a, b), product(a, b))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"a": 3}, "a is a int"),
        ({"b": (None, None)}, "b is None; it must be a tensor"),
        ({"bias": 1.0}, "bias is a float; it must be a tensor"),
        ({"bias": (1.0, 2.0)}, "bias is a list or tuple; it must be a tensor"),
        ({"out": "here"}, "out is a str; it must be a tensor"),
        ({"num_sms": 1.5}, "num_sms is a float; it must be an int"),
        ({"out_dtype": "bfloat16"}, "out_dtype is 'bfloat16'; it must be a torch dtype"),
        ({"out_dtype": "bfloat16", "out": empty(2, 2)}, "out_dtype is 'bfloat16'; it must be"),
    ],
)
def test_wrong_python_types(arguments, message):
    with pytest.raises(TypeError, match=f"^gemm: {message}"):
        octile.gemm(**{"a": per_row(2, 128), "b": per_block(2, 128), **arguments})


def test_a_list_has_no_quantized_results():
    with pytest.raises(ValueError, match=r"^gemm_list: out_dtype is Quantized"):
        octile.gemm_list([per_row(2, 128)], [per_block(2, 128)], out_dtype=octile.Quantized)


@pytest.mark.parametrize("name", ["b", "b's scales", "out", "bias"])
def test_mixed_devices(gpu, name):
    tensors = dict(zip(("b", "b's scales"), per_block(8, 128), strict=True))
    tensors |= {"out": empty(2, 8), "bias": empty(8)}
    tensors[name] = tensors[name].cpu()
    b = tensors.pop("b"), tensors.pop("b's scales")
    with pytest.raises(ValueError, match=f"{name} is on cpu but a is on cuda:0"):
        octile.gemm(per_row(2, 128), b, **tensors)


BAD_GROUPED = {
    "offsets has dtype int64; it must be int32": lambda: {"offsets": torch.tensor([1, 6])},
    r"offsets has shape \[3\]; it must be \[2\]": lambda: {"offsets": int32([0, 1, 6])},
    r"indices has shape \[2\]; it must be \[6\]": lambda: {"indices": int32([0, 1])},
    r"a must be \[2, M, K\]": lambda: {"counts": int32([1, 1])},
    "got 0 of offsets, indices and counts": dict,
    "got 2 of": lambda: {"offsets": int32([1, 6]), "counts": int32([1, 1])},
    "alignment is 0": lambda: {"offsets": int32([1, 6]), "alignment": 0},
    "expected_rows is -1": lambda: {"offsets": int32([1, 6]), "expected_rows": -1},
    r"it must be \[G, N, K\]": lambda: {"offsets": int32([1, 6]), "b": per_block(8, 128)},
    "at most 65536 are supported": lambda: {
        "offsets": int32([1, 6]),
        "b": integers(1, 8, 128).expand(65537, 8, 128),
    },
    "zero_padding would erase": lambda: {
        "offsets": int32([1, 6]),
        "out": empty(6, 8),
        "accumulate": True,
        "zero_padding": True,
    },
}


@pytest.mark.parametrize("message", BAD_GROUPED)
def test_grouped_gemm(device, message):
    arguments = {"a": per_row(6, 128), "b": per_block(2, 8, 128), **BAD_GROUPED[message]()}
    with pytest.raises(ValueError, match=f"^grouped_gemm: .*{message}"):
        octile.grouped_gemm(**arguments)


def test_gemm_list(device):
    a, b, half = per_row(4, 128), per_block(8, 128), empty(4, 128)
    with pytest.raises(ValueError, match="b has 1 items but a has 2"):
        octile.gemm_list([a, a], [b])
    with pytest.raises(ValueError, match="problem 1: b has K = 256"):
        octile.gemm_list([a, a], [b, per_block(8, 256)])
    with pytest.raises(ValueError, match=r"problem 1: .* separate lists"):
        octile.gemm_list([a, half], [b, half])
    with pytest.raises(ValueError, match="only float8_e4m3fn data may"):
        octile.gemm_list([(half, a[1])], [half])
    with pytest.raises(ValueError, match="out overlaps out of problem"):
        octile.gemm_list([a, a], [b, b], out=[empty(4, 8)] * 2)
    with pytest.raises(ValueError, match="problem 0: out overlaps a of problem 1"):
        octile.gemm_list([per_row(4, 128), a], [b, b], out=[a[0][:, :8], empty(4, 8, dtype=E4M3)])


def test_quantizers(device):
    x = empty(4, 256)
    with pytest.raises(ValueError, match=r"block is \(1, 64\)"):
        octile.quantize(x, (1, 64))
    with pytest.raises(ValueError, match="x has dtype float8_e4m3fn"):
        octile.quantize(x.to(E4M3))
    with pytest.raises(ValueError, match="amax_floor is -1"):
        octile.quantize(x, amax_floor=-1)
    with pytest.raises(ValueError, match=r"it must be \[4, 2\]"):
        octile.quantize(x, out=per_block(4, 256))
    with pytest.raises(ValueError, match="out overlaps x"):
        octile.quantize(x, out=(x.view(E4M3)[:, :256], torch.empty(4, 2)))
    with pytest.raises(ValueError, match=r"\[G, max_m, K\] with counts"):
        octile.quantize(x, counts=int32([1]))
    with pytest.raises(ValueError, match="offsets has dtype int64"):
        octile.quantize_transposed(x, offsets=torch.tensor([4]))
    with pytest.raises(ValueError, match="out has dtype float8_e4m3fn"):
        octile.dequantize(per_row(4, 256), out_dtype=E4M3)


def _retyped(tensor, dtype):
    return torch.empty(tensor.shape, dtype=dtype, device=tensor.device)


def ways_to_spoil(case, place, memory):
    """Tensors that cannot stand in one place of a call, each with what the error must mention."""
    tensor = place.within(memory)
    yield _retyped(tensor, torch.float64), "float64"
    if tensor.dtype == torch.float32:
        yield _retyped(tensor, torch.int32), "int32"  # as packed scales would be
    yield tensor[(None,) * (9 - tensor.ndim)], r"9 dimensions|\[1, 1, 1, "
    is_output, wider = place in case.memory.outputs, tensor.shape[-1] + 1
    # The length of moe_route's offsets, or of the logits, is what says how many experts there are.
    counts_experts = (is_output and tensor.ndim == 1) or place is case.arguments.get("logits")
    # With offsets, a transpose has room for one more gathered row.
    is_gather = case.function is octile.quantize_transposed and place is case.arguments.get(
        "gather"
    )
    if not counts_experts and not is_gather:
        yield tensor.new_empty(*tensor.shape[:-1], wider), rf"\b{wider}\b|has shape|has K"
    if tensor.is_cuda:
        yield torch.empty(tensor.shape, dtype=tensor.dtype), "is on cpu"
    if is_output:
        yield tensor[:1].expand_as(tensor), "overlaps itself|is not contiguous"
        inputs = [other for other in case.memory.places if other not in case.memory.outputs]
        inputs = [other for other in inputs if other is not case.arguments.get("residual")]
        yield place.view(memory[inputs[-1].bytes.start :]), "overlaps"


@pytest.mark.parametrize("operation", OPERATIONS)
def test_one_bad_tensor_at_a_time(back_end, operation):
    case = plain_case(operation, m=6, n=160)
    # Twice the room lets an output start wherever an input does.
    before = case.image.repeat(2)
    memory = before.to(back_end, copy=True)
    for place in case.memory.places:
        for bad, mention in ways_to_spoil(case, place, memory):
            with pytest.raises(ValueError, match=rf"^\w+: .*({mention})"):
                case.replacing(place, bad, memory)()
    assert torch.equal(memory.cpu(), before)
    case.bound_to(memory)()
    case.memory.check(before, memory.cpu())
