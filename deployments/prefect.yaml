# Bidwright on a Prefect work pool named "bidwright"; see docs/deployment.md.
# Its workers need Bidwright installed, and the store's credentials in their own environment.
name: bidwright

# The code is an installed package, so there is nothing to fetch.
pull:
  - prefect.deployments.steps.set_working_directory:
      directory: .

definitions:
  pool: &pool
    name: bidwright
    job_variables:
      env:
        # Filled in by `prefect deploy`: the settings file's absolute path, as the workers see it.
        BIDWRIGHT_CONFIG: "{{ $BIDWRIGHT_CONFIG }}"
        DO_NOT_TRACK: "1"
        PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY: "false"

deployments:
  - name: nightly
    entrypoint: bidwright.flows.runs.nightly
    work_pool: *pool
    concurrency_limit: 1
    schedules:
      # `[schedule] cron` is not read here. Keep this time zone equal to `timezone` in the settings.
      - cron: "0 3 * * *"
        timezone: UTC
  - name: backfill
    entrypoint: bidwright.flows.runs.backfill
    work_pool: *pool
  - name: ingest
    entrypoint: bidwright.flows.runs.ingest
    work_pool: *pool
  - name: what-if
    entrypoint: bidwright.flows.runs.replay
    work_pool: *pool
  - name: stages
    entrypoint: bidwright.flows.runs.run
    work_pool: *pool
