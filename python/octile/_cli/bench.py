"""Check and time Octile beside DeepGEMM, if it is installed, and cuBLAS."""

import argparse
import sys
from pathlib import Path

import torch

import octile
from octile._bench import overheads, peers, report
from octile._bench.measure import Conditions, WrongResultError, measure
from octile._bench.suites import SUITES
from octile._cli.common import (
    CommandError,
    add_device_argument,
    add_suite_argument,
    choose_device,
    import_tool,
    shape_argument,
)
from octile._measure.shape import Shape
from octile._measure.workloads import BUILDERS
from octile._runtime import tuning

_CPU_SHAPES = [Shape("dense", 1, m, 1536, 576) for m in (1, 16, 256)]


def _new_file(text: str) -> Path:
    path = Path(text)
    if path.is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"{text!r} is not a file in a folder that exists")
    return path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_suite_argument(
        parser, SUITES, "suites to run (default: all on a GPU, and a few small shapes on the CPU)"
    )
    parser.add_argument(
        "--shape",
        action="extend",
        nargs="+",
        default=[],
        type=lambda text: shape_argument(text, (*BUILDERS, "moe")),
        help="your own shapes: MxNxK, wgrad:MxNxK, or OP:GxMxNxK where OP is batched, masked, "
        "contiguous, gated, k_grouped or list, or moe:EXPERTSxTOKENSxINTERMEDIATExHIDDEN",
    )
    parser.add_argument(
        "--overheads",
        action="store_true",
        help="first measure start-up, host time and the quantizers (on a GPU)",
    )
    parser.add_argument(
        "--tuned",
        action="store_true",
        help="use what `octile tune` has saved, which is otherwise ignored",
    )
    parser.add_argument(
        "--batch-invariant", action="store_true", help="time Octile with batch_invariant=True"
    )
    parser.add_argument(
        "--interleaved",
        action="store_true",
        help="follow every call with a small ordinary kernel, whose time is included",
    )
    parser.add_argument("--json", type=_new_file, metavar="FILE", help="write the results here")
    parser.add_argument("--plot", type=_new_file, metavar="FILE", help="a .png, .svg or .pdf")
    add_device_argument(parser)


def _selection(arguments: argparse.Namespace, on_gpu: bool) -> list[tuple[str, Shape]]:
    suites, shapes = arguments.suite, arguments.shape
    if not suites and not shapes:
        suites, shapes = (list(SUITES), []) if on_gpu else ([], _CPU_SHAPES)
    chosen = [(name, shape) for name in suites for shape in SUITES[name].shapes]
    return list(dict.fromkeys(chosen + [("custom", shape) for shape in shapes]))


def run(arguments: argparse.Namespace) -> None:
    with tuning.in_use(arguments.tuned):
        _run(arguments)


def _run(arguments: argparse.Namespace) -> None:
    if arguments.plot:
        import_tool("matplotlib", "--plot")
        if arguments.plot.suffix.lower() not in (".png", ".svg", ".pdf"):
            raise CommandError(f"--plot is {arguments.plot}; it must end in .png, .svg or .pdf")
    device, description = choose_device(arguments.device)
    on_gpu = device.type == "cuda"
    environment = {"device": description, "octile": octile.__version__, "torch": torch.__version__}
    print(f"Running on {description}.")
    environment["tuning"] = "none"
    if arguments.tuned:
        table = tuning.table(device.index)
        if not table.plans:
            raise CommandError(f"--tuned has {table}; run `octile tune` first")
        environment["tuning"] = table.contents()
        print(f"Tuned with {table}.")
    conditions = Conditions(arguments.batch_invariant, arguments.interleaved)
    if chosen := ", ".join(name for name, is_on in conditions._asdict().items() if is_on):
        environment["conditions"] = chosen
        print(f"Conditions: {chosen}.")
    if on_gpu and peers.deep_gemm() is None:
        print("DeepGEMM is not installed, so cuBLAS is the only peer.")
    elif on_gpu:
        environment["deep_gemm"] = str(getattr(peers.deep_gemm(), "__version__", "unknown"))

    if arguments.overheads:
        if not on_gpu:
            raise CommandError("--overheads needs a GPU")
        print(*overheads.measure(device), sep="\n", end="\n\n")

    selection = _selection(arguments, on_gpu)
    results = []
    for number, (suite, shape) in enumerate(selection, 1):
        print(f"[{number}/{len(selection)}] {suite} {shape}", file=sys.stderr, flush=True)
        try:
            results.append(measure(suite, shape, device, conditions))
        except (WrongResultError, ValueError, torch.OutOfMemoryError) as error:
            raise CommandError(str(error)) from None
        torch.cuda.empty_cache()

    print(report.table(results))
    if arguments.json:
        report.write_json(results, environment, arguments.json)
    if arguments.plot:
        report.write_plot(results, f"Octile on {description}", arguments.plot)
