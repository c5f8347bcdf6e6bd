# `python -m example_repo` and `dagster dev` share this storage, unless $DAGSTER_HOME is set.
storage:
  sqlite:
    base_dir: .orca/dagster

telemetry:
  enabled: false

nux:
  enabled: false
