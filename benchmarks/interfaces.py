"""Every feature through Python, the command line and a deployment, at three input sizes."""

import os
import shutil
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from uuid import UUID

from benchmarks.harness import EXECUTABLE, ResultRow, format_duration, measure_seconds, time_command, track_peak_memory
from benchmarks.inputs import NightlyInputs, create_demo_inputs, create_scaled_inputs
from bidwright import Project
from bidwright.tasks.pipeline.graph import SELECTABLE_STAGES

COLUMNS = ("feature", "the demo's size", "usual", "ten times", "largest process: usual, ten times")
INPUT_FACTORIES: dict[str, Callable[[Path], NightlyInputs]] = {
    "small": create_demo_inputs,
    "usual": partial(create_scaled_inputs, scale=1),
    "tenfold": partial(create_scaled_inputs, scale=10),
}
CAMPAIGN_ID = "campaign-00004"


@dataclass(frozen=True)
class InterfaceCase:
    """One feature as a Python call, as command-line arguments, and as a deployment's name and parameters."""

    name: str
    function: Callable[[Project], object]
    arguments: list[object]
    deployment: tuple[str, dict[str, object]] | None = None


@dataclass
class CaseMeasurement:
    """The time through each interface, and the peak memory of the command."""

    seconds: list[float] = field(default_factory=list)
    peak_gb: float = 0.0


Measurements = dict[str, CaseMeasurement]


def iter_cases(inputs: NightlyInputs) -> Iterator[InterfaceCase]:
    """Yield the cases in dependency order, so that each times only its own work."""
    day, impressions, csv_options = str(inputs.day), inputs.impressions_to_score, ["--format", "csv"]

    def ingest_file(kind: str, project: Project) -> None:
        project.ingest(kind, inputs.files[kind], day=day)

    for kind, file in inputs.files.items():
        yield InterfaceCase(
            f"ingest {kind}",
            partial(ingest_file, kind),
            ["ingest", kind, file, "--day", day],
            ("ingest", {"kind": kind, "files": [str(file)], "day": day}),
        )
    for stage in SELECTABLE_STAGES:
        yield InterfaceCase(
            stage,
            partial(Project.run, day=day, only=[stage]),
            ["study", "--day", day] if stage == "study" else ["run", "--day", day, "--only", stage],
            (stage, {"day": day}),
        )
    yield InterfaceCase(
        "replay", partial(Project.replay, day=day), ["replay", "--day", day, *csv_options], ("what-if", {"day": day})
    )
    yield InterfaceCase("curve", lambda project: project.budget_curve(CAMPAIGN_ID), ["curve", CAMPAIGN_ID])
    yield InterfaceCase("show bids", lambda project: project.table("bids"), ["show", "bids", *csv_options])
    yield InterfaceCase(
        "score creatives",
        lambda project: project.score_creatives(*inputs.images_to_score),
        ["score", "creatives", *inputs.images_to_score, *csv_options],
    )
    yield InterfaceCase(
        "score context",
        lambda project: project.score_context(impressions),
        ["score", "context", impressions, *csv_options],
    )


def run_benchmark(temp_directory: Path) -> Iterator[ResultRow]:
    """Time the demo, and then every case at every size."""
    results: dict[str, Measurements] = {size: defaultdict(CaseMeasurement) for size in INPUT_FACTORIES}
    for size, create_inputs in INPUT_FACTORIES.items():
        (directory := temp_directory / size).mkdir()
        inputs = create_inputs(directory)
        cases = list(iter_cases(inputs))
        if size == "small":
            measure_python(inputs, cases, defaultdict(CaseMeasurement))  # imports and compiles the kernels
            seconds = time_command(directory, "demo")
            yield ResultRow("`bidwright demo`, all stages (target: 90 s)", format_duration(seconds))
        for measure_interface in (measure_python, measure_commands, measure_deployments):
            measure_interface(inputs, cases, results[size])
            print(f"{size}, {measure_interface.__name__}: {dict(results[size])}", file=sys.stderr, flush=True)
        shutil.rmtree(directory)
    for case in cases:
        by_size = [measurements[case.name] for measurements in results.values()]
        small, usual, tenfold = (", ".join(map(format_duration, result.seconds)) for result in by_size)
        memory = ", ".join(f"{result.peak_gb:.2f} GB" for result in by_size[1:])
        yield ResultRow(f"`{case.name}`", small, usual, tenfold, memory)


def measure_python(inputs: NightlyInputs, cases: list[InterfaceCase], measurements: Measurements) -> None:
    """Add each case's time through `Project` to `measurements`."""
    with clone_base_project(inputs) as directory:
        project = Project(directory / "bidwright.toml")
        for case in cases:
            measurements[case.name].seconds.append(measure_seconds(partial(case.function, project)))


def measure_commands(inputs: NightlyInputs, cases: list[InterfaceCase], measurements: Measurements) -> None:
    """Add each case's time and peak memory through the command line to `measurements`."""
    with clone_base_project(inputs) as directory:
        for case in cases:
            with track_peak_memory() as peak_gb:
                measurements[case.name].seconds.append(time_command(directory, *case.arguments))
            measurements[case.name].peak_gb = peak_gb[0]


def measure_deployments(inputs: NightlyInputs, cases: list[InterfaceCase], measurements: Measurements) -> None:
    """Add the time of each case that has a deployment to `measurements`."""
    with clone_base_project(inputs) as directory, start_server(directory) as urls:
        for case in cases:
            if case.deployment:
                seconds = measure_seconds(partial(run_deployment, urls, *case.deployment))
                measurements[case.name].seconds.append(seconds)


@contextmanager
def clone_base_project(inputs: NightlyInputs) -> Iterator[Path]:
    """Yield a temporary copy of the base project. Stored objects are immutable, so hard links suffice."""
    directory = inputs.base_directory.with_name("clone")
    shutil.copytree(inputs.base_directory, directory, copy_function=os.link)
    yield directory
    # A stage that was skipped for lack of input would appear fast.
    store = Project(directory / "bidwright.toml").store
    skipped_stages = [
        name for name in SELECTABLE_STAGES if name != "handover" and not store.find_manifest(name, inputs.day)
    ]
    if skipped_stages or not store.list_days("handover"):
        raise RuntimeError(f"These stages wrote no manifest: {skipped_stages or ['handover']}")
    shutil.rmtree(directory)


@contextmanager
def start_server(directory: Path) -> Iterator[dict[str, str]]:
    """Run `bidwright serve` in `directory`, and yield the URLs that it prints, by name, and its `password`."""
    command: list[str | Path] = [EXECUTABLE, "serve", "--port", "0"]
    with subprocess.Popen(
        command, cwd=directory, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
    ) as server:
        try:
            assert server.stdout
            urls: dict[str, str] = {}
            while SELECTABLE_STAGES[-1] not in urls:  # the last line
                name, url = server.stdout.readline().rsplit(maxsplit=1)
                urls[name] = url
            yield urls | {"password": (directory / "bidwright-server/password").read_text().strip()}
        finally:
            server.terminate()


def run_deployment(urls: dict[str, str], name: str, parameters: dict[str, object]) -> None:
    """Submit a flow run of the deployment `name`, and wait until it completes."""
    from prefect.client.orchestration import SyncPrefectClient

    with SyncPrefectClient(
        f"{urls['Prefect UI']}/api", auth_string=urls["password"], httpx_settings={"trust_env": False}
    ) as client:
        deployment_id = UUID(urls[name].rpartition("/")[2])
        flow_run = client.create_flow_run_from_deployment(deployment_id, parameters=parameters)
        while not (state := client.read_flow_run(flow_run.id).state) or not state.is_final():
            time.sleep(0.2)
    if not state.is_completed():
        raise RuntimeError(state.message)
