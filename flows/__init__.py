"""Prefect flows and tasks: parameters, retries and artifacts."""

import os

TELEMETRY_OPT_OUT = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "ORT_DISABLE_TELEMETRY": "1",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_TELEMETRY_ENABLE_RESOURCE_METRICS": "false",
}

# Prefect reads these on import, also where no launcher has set them: in a work pool, or a user's program.
for _name, _value in TELEMETRY_OPT_OUT.items():
    os.environ.setdefault(_name, _value)
