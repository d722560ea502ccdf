"""Results as a table, as JSON and as a plot."""

import io
import json
import statistics

from octile._bench.measure import Result

JSON_FORMAT = 1


def _by_suite(results: list[Result]) -> dict[str, list[Result]]:
    suites: dict[str, list[Result]] = {}
    for result in results:
        suites.setdefault(result.suite, []).append(result)
    return suites


def _score(results: list[Result]) -> float | None:
    speedups = [speedup for result in results if (speedup := result.speedup())]
    return statistics.geometric_mean(speedups) if speedups else None


def _number(value: float | None, suffix: str = "") -> str:
    return "-" if value is None else f"{value:.2f}{suffix}"


def _suite_table(suite: str, results: list[Result]) -> str:
    names = list(dict.fromkeys(name for result in results for name in result.times_us))
    rows = [[f"{suite} (us)", "floor", *names, "speedup", "plan"]]
    for result in results:
        times = [_number(result.times_us.get(name)) for name in names]
        speedup = _number(result.speedup(), "x")
        rows.append([str(result.shape), _number(result.floor_us), *times, speedup, result.plan])
    widths = [max(len(cell) for cell in column) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:-1], widths[1:-1]), row[-1]])
        for row in rows
    ]
    lines += [
        f"not timed: {name} on {result.shape}: {reason}"
        for result in results
        for name, reason in result.dropped.items()
    ]
    if (score := _score(results)) is not None:
        lines.append(f"{suite}: {score:.3f}x the fastest peer")
    return "\n".join(lines)


def table(results: list[Result]) -> str:
    return "\n\n".join(_suite_table(*item) for item in _by_suite(results).items())


def as_json(results: list[Result], environment: dict[str, str]) -> bytes:
    document = {
        "format": JSON_FORMAT,
        "environment": environment,
        "suites": {
            suite: {"speedup": _score(members), "target": None}  # format 1 has the key
            for suite, members in _by_suite(results).items()
        },
        "results": [
            {
                "suite": result.suite,
                **result.shape._asdict(),
                "plan": result.plan,
                "floor_us": result.floor_us,
                "times_us": result.times_us,
                "speedup": result.speedup(),
                "dropped": result.dropped,
            }
            for result in results
        ],
    }
    return (json.dumps(document, indent=1) + "\n").encode()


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
        score = _score(members)
        if score is None:
            panel.barh(labels, [result.times_us["octile"] for result in members])
            panel.set_title(f"{suite}: microseconds", loc="left")
        else:
            speedups = [result.speedup() or 0 for result in members]
            colours = ["tab:blue" if speedup >= 1 else "tab:red" for speedup in speedups]
            panel.bar_label(panel.barh(labels, speedups, color=colours), fmt="%.2f", fontsize=7)
            limits = [
                speedup * result.times_us["octile"] / (result.floor_us or 1)
                for result, speedup in zip(members, speedups, strict=True)
            ]
            panel.plot(limits, labels, "k|", label="at the hardware floor")
            panel.axvline(1, color="grey", linewidth=0.8)
            panel.set_title(f"{suite}: {score:.2f}x the fastest peer", loc="left")
            panel.legend(loc="lower right", fontsize=7)
        panel.set_ylim(len(members) - 0.4, -0.6)
        panel.tick_params(labelsize=7)
    image = io.BytesIO()
    figure.savefig(image, format=file_type, dpi=110)
    return image.getvalue()
