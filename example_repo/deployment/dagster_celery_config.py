"""Celery worker settings. dagster-celery imports this module by name from `PYTHONPATH`."""

import os

broker_url = result_backend = os.environ["CELERY_BROKER"]

# The broker keeps a step until it has finished, and redelivers it if its worker dies.
task_acks_late = True
# If only the step's process dies, the worker requeues the step immediately.
task_reject_on_worker_lost = True
worker_lost_wait = 1
# Steps that a dead worker had prefetched would also wait for the visibility timeout.
worker_prefetch_multiplier = 1
# Redis redelivers even a running step after this many seconds, so it must exceed any step's time.
broker_transport_options = {"visibility_timeout": 3600}
