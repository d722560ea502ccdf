"""Finds the plans that could run a call, and draws one."""

from octile._runtime import planner
from octile._runtime.native import library

_NEVER_LEGAL = planner.Plan(*[0] * len(planner.Plan._fields))


def _runs_under(plan, call):
    """A plan that is refused writes nothing."""
    try:
        with planner.forced(plan):
            call()
    except ValueError as error:
        if "not legal" not in str(error):
            raise
        return False
    return True


def candidate_fields(call):
    """The planner's candidates, without a launch. Converting all would outlast a random case."""
    has_nothing_to_plan = _runs_under(_NEVER_LEGAL, call)
    return [] if has_nothing_to_plan else library.candidate_plans()


def _varied(draw, plan):
    """Something that the planner would not choose, but a tuning table could."""
    changes = {
        "clusters": draw.pick(1, 2, 3, 7, plan.clusters + 1),
        "stages": draw.between(2, plan.stages),
        "output_buffer": draw.pick(planner.ONE_SLOT, planner.WHOLE_TILE, planner.FOR_FEEDER),
        "cluster_rows": draw.pick(1, 2, 2, 4),
        "cluster_cols": draw.pick(1, 2, 2, 4),
        "band": draw.between(1, 5),
        "prefetch_blocks": draw.between(0, 9),
        "handover_blocks": draw.pick(0, 1, 100),
        "streaming_rows": draw.between(0, 64),
        "fetch_ahead": draw.between(0, 1),
    }
    return plan._replace(**{name: value for name, value in changes.items() if draw.chance(0.3)})


def run_under_drawn_plan(case, call):
    """Leaves the plan in `case.plan`."""
    draw, fields = case.plan_draw, candidate_fields(call)
    if not fields:
        return
    # Where K can be split, that crowds out the other plans, so each sort gets half the draws.
    sample = [planner.Plan(*fields[draw.pick(*range(len(fields)))]) for _ in range(8)]
    splits = draw.chance(0.5)
    candidate = max(sample, key=lambda plan: (plan.k_splits > 1) == splits)
    for case.plan in (_varied(draw, candidate), _varied(draw, candidate), candidate):
        if _runs_under(case.plan, call):
            return
    raise AssertionError("the planner's own candidate is not legal")
