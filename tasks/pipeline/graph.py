"""The graph of stages. The flows, `Project` and `status` all read their order from here."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, timedelta
from typing import NamedTuple

from bidwright.storage.errors import BidwrightError
from bidwright.tasks.bids import BidsMetadata
from bidwright.tasks.bids.stage import BIDS
from bidwright.tasks.calibration.daily import DAY_OUTCOMES_STAGE
from bidwright.tasks.calibration.history import History
from bidwright.tasks.context.stage import CONTEXT
from bidwright.tasks.core.days import list_window_days
from bidwright.tasks.core.stage import Stage, StageContext
from bidwright.tasks.creatives.stage import CREATIVES
from bidwright.tasks.curves.daily import DAY_CURVES_STAGE
from bidwright.tasks.curves.stage import CURVES
from bidwright.tasks.evaluation.stage import EVALUATION
from bidwright.tasks.gate.stage import GATE
from bidwright.tasks.handover.stage import HANDOVER
from bidwright.tasks.replay.window import Window
from bidwright.tasks.report.stage import create_report_stage
from bidwright.tasks.results.stage import RESULTS
from bidwright.tasks.study.stage import STUDY, split_logs


class Step(NamedTuple):
    """One stage on one day."""

    day: date
    stage: str


@dataclass(frozen=True)
class Node:
    """A stage and its dependencies.

    Attributes:
        stage: None for the hand-over, which changes the live bids instead of computing tables.
        input_kinds: The kinds of input that it reads. A failed ingest of one blocks it.
        required_stages: Stages of the same day that are selected with it. A failure of one blocks it.
        optional_stages: Stages of the same day that it waits for, if they are in the run.
        previous_day_stages: Stages of the day before that it waits for, if they are in the run.
        list_supporting_steps: Returns further steps, of any day, whose results it reads. They are added to
            the run without being reported. If one fails, this stage fails with its message on reading it.
    """

    stage: Stage | None
    input_kinds: tuple[str, ...] = ()
    required_stages: tuple[str, ...] = ()
    optional_stages: tuple[str, ...] = ()
    previous_day_stages: tuple[str, ...] = ()
    list_supporting_steps: Callable[[StageContext], list[Step]] = lambda context: []


class StepDependencies(NamedTuple):
    """The upstream steps of one step. Only a failure among `required` blocks it."""

    required: list[Step]
    optional: list[Step]


def _list_window_replays(context: StageContext) -> list[Step]:
    # Chosen from the settings alone, so that an ingest during the run cannot leave a day out.
    days, excluded_days = list_window_days(context.settings, context.day), context.settings.bids.exclude_days
    return [Step(day, DAY_CURVES_STAGE.name) for day in days if day not in excluded_days]


def _list_calibration_days(context: StageContext) -> list[Step]:
    # If an ingest during the run adds a day, the next pass over the graph lists it.
    history = History.from_context(context, Window.from_context(context))
    return [Step(log.day, DAY_OUTCOMES_STAGE.name) for log in history.window.logs] if history else []


def _list_evaluated_outcomes(context: StageContext) -> list[Step]:
    # Its clicks are compared with the plan. A calibrated plan needs its features too, even on a day without clicks.
    previous_context = context.with_day(context.day - timedelta(1))
    plan = context.store.find_manifest(BIDS.name, previous_context.day)
    is_needed = (
        Window.from_days(context.store, [context.day]).has_column("clicked")
        or (plan and BidsMetadata.from_manifest(plan).calibration)
        or _list_calibration_days(previous_context)
    )
    return [Step(context.day, DAY_OUTCOMES_STAGE.name)] if is_needed else []


def _list_training_curves(context: StageContext) -> list[Step]:
    training_logs, _ = split_logs(context)
    return [Step(log.day, CURVES.name) for log in training_logs[-1:]]


def _list_charted_curves(context: StageContext) -> list[Step]:
    # Needed when the report runs alone: the curves of an up-to-date plan may have been replaced since.
    return [Step(context.day, CURVES.name)] if BIDS.find_cached_manifest(context) else []


ANALYSES = (CURVES, BIDS, EVALUATION, GATE, RESULTS, CREATIVES, CONTEXT, STUDY)

# In topological order, with the hand-over as early as its dependencies allow.
GRAPH = {
    "day_curves": Node(DAY_CURVES_STAGE),
    "day_outcomes": Node(DAY_OUTCOMES_STAGE),
    "curves": Node(CURVES, input_kinds=("auctions",), list_supporting_steps=_list_window_replays),
    "bids": Node(
        BIDS,
        input_kinds=("auctions", "conversions", "goals"),
        required_stages=("curves",),
        list_supporting_steps=_list_calibration_days,
    ),
    "gate": Node(GATE, required_stages=("bids",), previous_day_stages=("bids", "gate")),
    "handover": Node(None, required_stages=("bids", "gate")),
    "evaluation": Node(
        EVALUATION,
        input_kinds=("auctions", "conversions", "goals"),
        required_stages=("bids",),
        previous_day_stages=("bids", "gate"),
        list_supporting_steps=_list_evaluated_outcomes,
    ),
    "results": Node(RESULTS, input_kinds=("results",)),
    "creatives": Node(CREATIVES, input_kinds=("creatives",), previous_day_stages=("creatives",)),
    "context": Node(CONTEXT, input_kinds=("impressions",)),
    "study": Node(STUDY, input_kinds=("auctions",), list_supporting_steps=_list_training_curves),
    "report": Node(
        create_report_stage(ANALYSES),
        optional_stages=tuple(stage.name for stage in ANALYSES),
        previous_day_stages=("bids",),
        list_supporting_steps=_list_charted_curves,
    ),
}
SELECTABLE_STAGES = [name for name in GRAPH if name not in (DAY_CURVES_STAGE.name, DAY_OUTCOMES_STAGE.name)]
BACKFILL_STAGES = [name for name in SELECTABLE_STAGES if name != HANDOVER]
ON_DEMAND_STAGES = ("study",)  # run only when selected by name


def select_stages(only: Iterable[str], *, include_handover: bool) -> list[str]:
    """Return the stages in `only` and those that they require, in graph order. Empty selects a whole night."""
    allowed = SELECTABLE_STAGES if include_handover else BACKFILL_STAGES
    selected = set(only) or set(allowed) - set(ON_DEMAND_STAGES)
    for name in sorted(selected - set(allowed)):
        if name == HANDOVER:
            raise BidwrightError("A backfill never touches the live bids. Use `bidwright run` to hand over.")
        raise BidwrightError(f"{name!r} is not a stage; use one of {', '.join(allowed)}.")
    for name in reversed(GRAPH):
        if name in selected:
            selected.update(GRAPH[name].required_stages)
    return [name for name in GRAPH if name in selected]


def get_input_kinds(stages: Iterable[str]) -> set[str]:
    """Return the kinds of input that `stages` read."""
    return {kind for name in stages for kind in GRAPH[name].input_kinds}


def list_steps(days: Sequence[date], stages: Sequence[str]) -> list[Step]:
    """Return each of `stages` on each of `days`, except that only the last day is handed over."""
    return [Step(day, name) for day in days for name in stages if name != HANDOVER or day == days[-1]]


def build_step_graph(context: StageContext, steps: Sequence[Step]) -> dict[Step, StepDependencies]:
    """Return the dependencies of `steps` and of their supporting steps, in topological order.

    Args:
        context: The settings and store to plan with. Its day is not used.
        steps: The result of `list_steps`.
    """
    graph: dict[Step, StepDependencies] = {}

    def add_step(step: Step) -> None:
        if step in graph:
            return
        node, supporting_steps = GRAPH[step.stage], []
        with suppress(BidwrightError):  # the step raises the same error when it runs
            supporting_steps = node.list_supporting_steps(context.with_day(step.day))
        for supporting_step in supporting_steps:
            add_step(supporting_step)
        optional_steps = [
            *supporting_steps,
            *(Step(step.day, name) for name in node.optional_stages),
            *(Step(step.day - timedelta(1), name) for name in node.previous_day_stages),
        ]
        graph[step] = StepDependencies(
            required=[Step(step.day, name) for name in node.required_stages],
            optional=[upstream for upstream in dict.fromkeys(optional_steps) if upstream in graph],
        )

    for step in steps:
        add_step(step)
    return graph
