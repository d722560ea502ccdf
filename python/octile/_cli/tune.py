"""Find the fastest plans for your shapes, and save them for later processes."""

import argparse
import statistics

from octile._bench.suites import SUITES
from octile._cli.common import (
    CommandError,
    add_device_argument,
    add_suite_argument,
    choose_device,
    positive,
    shape_argument,
)
from octile._measure.shape import PRODUCTS
from octile._runtime import tuning
from octile._runtime.text import first_line
from octile._tune.api import DEFAULT_SECONDS, DEFAULT_TOKENS, tune

_SUITES = [name for name, suite in SUITES.items() if suite.shapes[0].op in PRODUCTS]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "shapes",
        nargs="*",
        type=shape_argument,
        metavar="SHAPE",
        help="MxNxK, wgrad:MxNxK, or OP:GxMxNxK where OP is batched, masked, contiguous, gated, "
        "k_grouped or list",
    )
    parser.add_argument("--file", metavar="CSV", help="shapes in columns m, n, k, op and groups")
    parser.add_argument("--model", help="a config.json, its folder, or a Hugging Face model")
    parser.add_argument(
        "--again",
        action="store_true",
        help="the shapes in every build's table for this device, each with the options it had",
    )
    parser.add_argument(
        "--tokens",
        nargs="+",
        type=positive,
        metavar="M",
        help=f"the model's batch sizes (default: 1, 2, 4, ... {DEFAULT_TOKENS[-1]})",
    )
    parser.add_argument(
        "--tensor-parallel", type=positive, metavar="GPUS", help="how many share the model's layers"
    )
    add_suite_argument(parser, _SUITES, "the shapes of these suites of `octile bench`")
    parser.add_argument(
        "--batch-invariant",
        action="store_true",
        help="tune for calls with that option, which the DeepGEMM layer sets",
    )
    parser.add_argument("--num-sms", type=positive, help="tune for calls with that option")
    parser.add_argument(
        "--specialize",
        action="store_true",
        help="also compile a kernel for each shape with NVRTC, and keep it where it is faster",
    )
    parser.add_argument(
        "--back-to-back",
        action="store_true",
        help="time calls one straight after another, and not each behind another library's kernel",
    )
    parser.add_argument(
        "--seconds",
        type=float,
        default=DEFAULT_SECONDS,
        help="to spend screening each product's plans (default: %(default)s)",
    )
    add_device_argument(parser)


def run(arguments: argparse.Namespace) -> None:
    if not arguments.model and (arguments.tokens or arguments.tensor_parallel):
        raise CommandError("--tokens and --tensor-parallel describe a model; add --model")
    shapes = arguments.shapes + [shape for name in arguments.suite for shape in SUITES[name].shapes]
    device, description = choose_device(arguments.device)
    print(f"Running on {description}.", flush=True)
    try:
        results = tune(
            map(str, shapes),
            file=arguments.file,
            model=arguments.model,
            again=arguments.again,
            tokens=arguments.tokens or DEFAULT_TOKENS,
            tensor_parallel=arguments.tensor_parallel or 1,
            batch_invariant=arguments.batch_invariant,
            num_sms=arguments.num_sms,
            specialize=arguments.specialize,
            back_to_back=arguments.back_to_back,
            seconds=arguments.seconds,
            device=device,
        )
    except (ValueError, RuntimeError) as error:
        raise CommandError(first_line(error).removeprefix("tune: ")) from None
    speedups = [result.default_us / result.tuned_us for result in results]
    faster, mean = sum(speedup > 1 for speedup in speedups), statistics.geometric_mean(speedups)
    print(f"{faster} of {len(results)} got faster, for a geometric mean of {mean:.3f}x over all.")
    print(f"Saved: {tuning.table(device.index)}")
