storage:
  postgres:
    postgres_url:
      env: DAGSTER_POSTGRES

# The default would have each worker write to a path on the launcher's disk.
compute_logs:
  module: dagster._core.storage.noop_compute_log_manager
  class: NoOpComputeLogManager

telemetry:
  enabled: false
