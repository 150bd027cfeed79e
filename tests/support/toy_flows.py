"""Minimal flows for the launcher's tests. Like the real ones, their tasks submit plain functions to Dask."""

import json
import os
from datetime import date
from typing import Literal

from distributed import Client
from prefect import flow, get_run_logger, task
from prefect.artifacts import create_markdown_artifact
from prefect.cache_policies import NO_CACHE
from prefect.types.entrypoint import EntrypointType

from tests.support.toy_functions import sleep_with_pid_file, sum_range_on_worker


def run_on_dask(function, *arguments):
    with Client(os.environ["BIDWRIGHT_DASK_ADDRESS"], set_as_default=False) as client:
        return client.submit(function, *arguments, pure=False).result()


@task
def sum_range(count: int) -> int:
    get_run_logger().warning("Fanning out")
    return run_on_dask(sum_range_on_worker, count)


@flow
def sum_flow(count: int) -> int:
    return sum_range.submit(count).result()


@flow
def sleep_flow(seconds: float = 0, pid_file: str = "") -> None:
    sleep_with_pid_file(seconds, pid_file)


@flow
def dask_sleep_flow(seconds: float, pid_file: str) -> None:
    # The client belongs to the flow, so an interrupt closes it and the task's thread ends.
    with Client(os.environ["BIDWRIGHT_DASK_ADDRESS"], set_as_default=False) as client:

        @task(cache_policy=NO_CACHE)
        def sleep_on_dask():
            client.submit(sleep_with_pid_file, seconds, pid_file).result()

        sleep_on_dask.submit().result()


@flow
def form_flow(
    first_day: date,
    last_day: date,
    goal: Literal["gmv", "per_ad"] = "gmv",
    only: list[Literal["curves", "bids", "report"]] = [],  # noqa: B006
    day: date | None = None,
    note: str = "",
    force: bool = False,
    files: list[str] = [],  # noqa: B006
) -> None:
    """Show each type of form field.

    Args:
        first_day: The first day to compute.
        last_day: The last day, inclusive.
        only: The stages to run.
        day: Yesterday, if empty.
    """
    create_markdown_artifact(
        f"# Headline\n\n| from | to | sum |\n| --- | --- | --- |\n| {first_day} | {last_day} | {sum_flow(5)} |",
        key="headline",
    )


def serve_toy_flows(services):
    """Serve the flows, and print the API URL and the deployment URLs as one line of JSON."""
    from bidwright.deployments.serve import serve_deployments

    options = {"entrypoint_type": EntrypointType.MODULE_PATH}
    deployments = [
        sleep_flow.to_deployment("sleep", concurrency_limit=1, **options),
        sleep_flow.to_deployment("cron", cron=os.environ.get("TOY_CRON", "0 0 1 1 *"), **options),
        dask_sleep_flow.to_deployment("dask", **options),
        form_flow.to_deployment("form", **options),
    ]
    serve_deployments(
        deployments,
        lambda deployment_urls: print(json.dumps([services.api_url, deployment_urls]), flush=True),
        services.check_running,
    )
