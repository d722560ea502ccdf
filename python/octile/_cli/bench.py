"""Check and time Octile beside cuBLAS, and DeepGEMM and vLLM if they are installed."""

import argparse
import gc
import sys
from pathlib import Path

import torch

import octile
from octile._bench import overheads, peers, report, vllm_experts
from octile._bench.measure import Conditions, measure
from octile._bench.result import Result, plainest
from octile._bench.suites import SUITES
from octile._cli.common import (
    CommandError,
    add_device_argument,
    add_suite_argument,
    choose_device,
    import_tool,
    positive,
)
from octile._cli.output_file import OutputFile
from octile._measure import glue, timing
from octile._measure.context import Context, default_contexts
from octile._measure.feasibility import require_feasible
from octile._measure.shape import (
    BLOCK_FORM,
    LAYERS,
    TRAIN_FORMS,
    AnyShape,
    Shape,
    parse_block_shape,
    parse_shape,
    parse_train_shape,
)
from octile._measure.workloads import BUILDERS
from octile._runtime import tuning
from octile._runtime.text import counted, first_line

_CPU_SHAPES = [Shape("dense", 1, m, 1536, 576) for m in (1, 16, 256)]
_PLOT_TYPES = ("png", "svg", "pdf")
# What the JSON file's `conditions` say of its `times_us`. Back to back, they say nothing.
_CONDITIONS = {Context.EARLY_RELEASE: "early_release", Context.ORDINARY: "interleaved"}


def _shape_argument(text: str) -> AnyShape:
    try:
        if (op := text.lower().rpartition(":")[0]) == "block":
            return parse_block_shape(text)
        if op in TRAIN_FORMS:
            return parse_train_shape(text)
        return parse_shape(text, (*BUILDERS, *LAYERS, "block", *TRAIN_FORMS))
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_suite_argument(
        parser, SUITES, "suites to run (default: all on a GPU, and a few small shapes on the CPU)"
    )
    parser.add_argument(
        "--shape",
        action="extend",
        nargs="+",
        default=[],
        type=_shape_argument,
        help="your own shapes: MxNxK, wgrad:MxNxK, or OP:GxMxNxK where OP is batched, masked, "
        "contiguous, gated, k_grouped or list; LAYER:EXPERTSxTOKENSxINTERMEDIATExHIDDEN where "
        f"LAYER is moe, moe_skewed or moe_parallel; block:{BLOCK_FORM}; or "
        + " or ".join(f"{op}:{form}" for op, form in TRAIN_FORMS.items()),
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
    contexts = parser.add_mutually_exclusive_group()
    contexts.add_argument(
        "--context",
        action="extend",
        nargs="+",
        choices=[*(context.value for context in Context), "all"],
        help="what runs in front of each product, and counts in its time: a small kernel that "
        "releases its successor early, an ordinary one, or only the previous product (default: "
        "the first two on a GPU)",
    )
    aliases = {"--interleaved": Context.ORDINARY, "--back-to-back": Context.BACK_TO_BACK}
    for flag, context in aliases.items():
        contexts.add_argument(
            flag,
            action="store_const",
            dest="context",
            const=[context.value],
            help=f"the same as --context {context.value}",
        )
    parser.add_argument(
        "--burst-ms",
        type=positive,
        default=timing.BURST_US // 1000,
        metavar="MS",
        help="how long each contender runs at a turn (default: %(default)s)",
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the results here")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="a .png, .svg or .pdf")
    add_device_argument(parser)


def _selection(arguments: argparse.Namespace, on_gpu: bool) -> list[tuple[str, AnyShape]]:
    suites, shapes = arguments.suite, arguments.shape
    if not suites and not shapes:
        suites, shapes = (list(SUITES), []) if on_gpu else ([], _CPU_SHAPES)
    chosen = [(name, shape) for name in suites for shape in SUITES[name].shapes]
    return list(dict.fromkeys(chosen + [("custom", shape) for shape in shapes]))


def _contexts(names: list[str] | None, device: torch.device) -> list[Context]:
    if not names:
        return default_contexts(device)
    chosen = [context for context in Context if context.value in names or "all" in names]
    if Context.EARLY_RELEASE in chosen and (obstacle := glue.obstacle(device)):
        raise CommandError(f"--context early-release is not available: {obstacle}; choose another")
    return chosen


class _Outputs:
    """Where the results go. Files are left as they are until there is a result."""

    def __init__(self, json: Path | None, plot: Path | None) -> None:
        if plot:
            import_tool("matplotlib", "--plot")
            self._plot_type = plot.suffix.lower().removeprefix(".")
            if self._plot_type not in _PLOT_TYPES:
                raise CommandError(f"--plot is {plot}; it must end in .png, .svg or .pdf")
        self._json = OutputFile("--json", json) if json else None
        self._plot = OutputFile("--plot", plot) if plot else None
        if self._json and self._plot and self._json.path == self._plot.path:
            raise CommandError(f"--json and --plot are both {plot}; give each its own file")

    def save_progress(self, results: list[Result], environment: dict[str, str]) -> None:
        """So that the results outlast even a process that is killed."""
        if self._json and not self._json.is_stream:
            self._json.write(report.as_json(results, environment))

    def finish(self, results: list[Result], environment: dict[str, str]) -> None:
        print(report.table(results), flush=True)
        if self._json:
            self._json.write(report.as_json(results, environment))
        if self._plot:
            title = f"Octile on {environment['device']}"
            self._plot.write(report.as_plot(results, title, self._plot_type))


def _describe(
    device: torch.device, name: str, tuned: bool, conditions: Conditions
) -> dict[str, str]:
    """Prints what the figures depend on, and returns it for the JSON file."""
    environment = {"device": name, "octile": octile.__version__, "torch": torch.__version__}
    print(f"Running on {name}.")
    environment["tuning"] = "none"
    if tuned:
        table = tuning.table(device.index)
        if not table.plans:
            raise CommandError(f"--tuned has {table}; run `octile tune` first")
        environment["tuning"] = table.contents()
        print(f"Tuned with {table}.")
    environment["contexts"] = ", ".join(context.value for context in conditions.contexts)
    environment["burst_ms"] = f"{conditions.burst_us / 1000:g}"
    chosen = [*conditions.options(), _CONDITIONS.get(plainest(conditions.contexts))]
    if any(chosen):
        environment["conditions"] = ", ".join(filter(None, chosen))
    if conditions.batch_invariant:
        print("Octile's own calls have batch_invariant=True.")
    if {Context.EARLY_RELEASE, Context.ORDINARY} <= set(conditions.contexts):
        print(
            "A product is timed behind a kernel that releases it early, and behind an ordinary "
            "one.\nThat kernel's time counts. A shape scores the geometric mean of its two "
            "speed-ups."
        )
    if device.type == "cuda" and (obstacle := glue.obstacle(device)):
        environment["triton"] = "none"
        print(f"{obstacle}, so blocks have no peers, and the ordinary kernel is torch's.")
    if device.type == "cuda" and peers.deep_gemm() is None:
        print("DeepGEMM is not installed, so cuBLAS is the only peer.")
    elif device.type == "cuda":
        environment["deep_gemm"] = str(getattr(peers.deep_gemm(), "__version__", "unknown"))
    return environment


def _describe_vllm() -> dict[str, str]:
    """It takes seconds to import, so this is only for runs that need it."""
    library = vllm_experts.load()
    if isinstance(library, str):
        print(f"{library}, so expert layers have no peer.")
        return {}
    return {"vllm": library.version}


def _measure(suite: str, shape: AnyShape, device: torch.device, conditions: Conditions) -> Result:
    try:
        gc.collect()  # the last shape's tensors are held by cycles
        torch.cuda.empty_cache()
        return measure(suite, shape, device, conditions)
    except (ValueError, RuntimeError, MemoryError) as error:
        raise CommandError(f"stopped at {shape}: {first_line(error)}") from None


def run(arguments: argparse.Namespace) -> None:
    outputs = _Outputs(arguments.json, arguments.plot)
    device, name = choose_device(arguments.device)
    if arguments.overheads and device.type != "cuda":
        raise CommandError("--overheads needs a GPU")
    selection = _selection(arguments, device.type == "cuda")
    try:
        for _, shape in selection:
            require_feasible(shape, device)
    except ValueError as error:
        raise CommandError(str(error)) from None
    contexts = _contexts(arguments.context, device)
    conditions = Conditions(contexts, arguments.batch_invariant, 1000 * arguments.burst_ms)
    environment = _describe(device, name, arguments.tuned, conditions)
    if device.type == "cuda" and any(shape.op in LAYERS for _, shape in selection):
        environment |= _describe_vllm()

    results: list[Result] = []

    def environment_so_far() -> dict[str, str]:
        missing = counted(len(selection) - len(results), "shape")
        is_complete = len(results) == len(selection)
        return environment if is_complete else environment | {"not_measured": missing}

    with tuning.in_use(arguments.tuned):
        if arguments.overheads:
            for line in overheads.measure(device):
                print(line, flush=True)
            print()
        try:
            for number, (suite, shape) in enumerate(selection, 1):
                print(f"[{number}/{len(selection)}] {suite} {shape}", file=sys.stderr, flush=True)
                results.append(_measure(suite, shape, device, conditions))
                outputs.save_progress(results, environment_so_far())
        finally:
            if results:
                outputs.finish(results, environment_so_far())
