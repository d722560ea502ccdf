"""Results as a table, as JSON and as a plot."""

import io
import json
import statistics

from octile._bench.result import (
    DROP_IN,
    Result,
    Times,
    drop_in_over_deep_gemm,
    over_eager_bf16,
    over_fastest_peer,
    score,
)
from octile._measure.context import Context
from octile._measure.shape import AnyShape, BlockShape, Shape, TrainShape

JSON_FORMAT = 1

# Whose speed-ups are scored, and over what.
_RATIOS = {
    "octile": (over_fastest_peer, "the fastest peer"),
    DROP_IN: (drop_in_over_deep_gemm, "DeepGEMM"),
}


def _by_suite(results: list[Result]) -> dict[str, list[Result]]:
    suites: dict[str, list[Result]] = {}
    for result in results:
        suites.setdefault(result.suite, []).append(result)
    return suites


def _contexts(results: list[Result]) -> list[Context]:
    return list(dict.fromkeys(context for result in results for context in result.contexts))


def _scored_title(suite: str, results: list[Result]) -> str:
    scored = dict.fromkeys(each.value for result in results for each in result.scored_contexts())
    return f"{suite}, {' and '.join(scored)}" if scored else suite


def _number(value: float | None, suffix: str = "") -> str:
    return "-" if value is None else f"{value:.2f}{suffix}"


def _grid(title: str, timed: list[tuple[Result, Times]]) -> list[str]:
    names = list(dict.fromkeys(name for _, times in timed for name in times))
    rows = [[f"{title} (us)", "floor", *names, "speedup", "drop-in", "plan"]]
    for result, times in timed:
        cells = [_number(result.floor_us), *(_number(times.get(name)) for name in names)]
        cells += [_number(ratio(times), "x") for ratio, _ in _RATIOS.values()]
        rows.append([str(result.shape), *cells, result.plan])
    return _aligned(rows)


def _memory_grid(suite: str, results: list[Result]) -> list[str]:
    names = list(dict.fromkeys(name for result in results for name in result.peak_bytes))
    rows = [[f"{suite}, peak memory (MB)", *names, "over bf16", ""]]
    for result in results:
        peaks = result.peak_bytes
        cells = [f"{peaks[name] / 1e6:.0f}" if name in peaks else "-" for name in names]
        rows.append([str(result.shape), *cells, _number(result.memory_over_eager_bf16(), "x"), ""])
    return [line.rstrip() for line in _aligned(rows)]


def _aligned(rows: list[list[str]]) -> list[str]:
    widths = [max(len(cell) for cell in column) for column in zip(*rows, strict=True)]
    return [
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:-1], widths[1:-1]), row[-1]])
        for row in rows
    ]


def _score_lines(title: str, results: list[Result], context: Context | None) -> list[str]:
    return [
        f"{title}: {name} is {found.mean:.3f}x {peer}, "
        f"and at worst {found.worst:.2f}x, on {found.worst_shape}"
        for name, (ratio, peer) in [*_RATIOS.items(), ("octile", (over_eager_bf16, "eager BF16"))]
        if (found := score(results, ratio, context))
    ]


def _suite_table(suite: str, results: list[Result]) -> str:
    lines, contexts = [], _contexts(results)
    if blocks := [(result, result.times_us) for result in results if not result.contexts]:
        lines += _grid(suite, blocks)
    if measured := [result for result in results if result.peak_bytes]:
        lines += _memory_grid(suite, measured)
    for context in contexts:
        title = f"{suite}, {context.value}"
        lines += _grid(title, [(each, each.contexts[context]) for each in results if each.contexts])
        if len(contexts) > 1:
            lines += _score_lines(title, results, context)
    lines += [
        f"not timed: {name} on {result.shape}: {reason}"
        for result in results
        for name, reason in result.dropped.items()
    ]
    lines += _score_lines(f"score of {_scored_title(suite, results)}", results, None)
    return "\n".join(lines)


def table(results: list[Result]) -> str:
    return "\n\n".join(_suite_table(*item) for item in _by_suite(results).items())


def _sizes(shape: AnyShape) -> dict[str, object]:
    """Every result of format 1 has these five keys."""
    if isinstance(shape, BlockShape):
        return Shape(shape.op, 1, shape.tokens, shape.intermediate, shape.hidden)._asdict()
    if isinstance(shape, TrainShape):
        sizes = Shape(shape.op, shape.experts, shape.tokens, shape.intermediate, shape.hidden)
        return sizes._asdict() | {"top_k": shape.top_k}
    return shape._asdict()


def _mean_of_speedup_key(results: list[Result]) -> float | None:
    speedups = [speedup for result in results if (speedup := over_fastest_peer(result.times_us))]
    return statistics.geometric_mean(speedups) if speedups else None


def _scores(results: list[Result], context: Context | None) -> dict[str, object]:
    found = {name: score(results, ratio, context) for name, (ratio, _) in _RATIOS.items()}
    return {name: each and each._asdict() for name, each in found.items()}


def as_json(results: list[Result], environment: dict[str, str]) -> bytes:
    suites = _by_suite(results)
    document = {
        "format": JSON_FORMAT,
        "environment": environment,
        "suites": {
            suite: {"speedup": _mean_of_speedup_key(members), "target": None}  # format 1 has it
            for suite, members in suites.items()
        },
        "scores": {
            suite: _scores(members, None)
            | {"contexts": {each.value: _scores(members, each) for each in _contexts(members)}}
            for suite, members in suites.items()
        },
        "results": [
            {
                "suite": result.suite,
                "shape": str(result.shape),
                **_sizes(result.shape),
                "plan": result.plan,
                "floor_us": result.floor_us,
                "times_us": result.times_us,
                "speedup": over_fastest_peer(result.times_us),
                "dropped": result.dropped,
                "peak_bytes": result.peak_bytes,
                "contexts": {each.value: times for each, times in result.contexts.items()},
                "scores": {name: result.speedup(ratio) for name, (ratio, _) in _RATIOS.items()},
            }
            for result in results
        ],
    }
    return (json.dumps(document, indent=1) + "\n").encode()


def _scored_us(result: Result) -> float:
    return statistics.geometric_mean(times["octile"] for times in result.scored_times())


def as_plot(results: list[Result], title: str, file_type: str) -> bytes:
    """A bar for each shape: its speed-up over the fastest peer, or its time if there is none."""
    from matplotlib.figure import Figure

    suites = _by_suite(results)
    heights = [len(members) + 3 for members in suites.values()]
    figure = Figure(figsize=(9, 0.17 * sum(heights) + 1), layout="constrained")
    figure.suptitle(title)
    panels = figure.subplots(len(suites), squeeze=False, height_ratios=heights)[:, 0]
    for panel, (suite, members) in zip(panels, suites.items(), strict=True):
        labels = [str(result.shape) for result in members]
        name, found = _scored_title(suite, members), score(members, over_fastest_peer)
        if found is None:
            panel.barh(labels, [_scored_us(result) for result in members])
            panel.set_title(f"{name}: microseconds", loc="left")
        else:
            speedups = [result.speedup(over_fastest_peer) or 0 for result in members]
            colours = ["tab:blue" if speedup >= 1 else "tab:red" for speedup in speedups]
            panel.bar_label(panel.barh(labels, speedups, color=colours), fmt="%.2f", fontsize=7)
            limits = [
                speedup * _scored_us(result) / (result.floor_us or 1)
                for result, speedup in zip(members, speedups, strict=True)
            ]
            panel.plot(limits, labels, "k|", label="at an H100's floor")
            panel.axvline(1, color="grey", linewidth=0.8)
            panel.set_title(f"{name}: {found.mean:.2f}x the fastest peer", loc="left")
            panel.legend(loc="lower right", fontsize=7)
        panel.set_ylim(len(members) - 0.4, -0.6)
        panel.tick_params(labelsize=7)
    image = io.BytesIO()
    figure.savefig(image, format=file_type, dpi=110)
    return image.getvalue()
