"""Copies a table on a local Spark cluster, with a fault in one task attempt of each copy.

It runs as its own process, because a process has only one Spark context.
"""

import os
import signal
import sys
import time
from functools import partial
from pathlib import Path
from unittest import mock

import psutil
from pyspark import SparkConf, SparkContext, TaskContext
from pyspark.java_gateway import launch_gateway
from pyspark.sql import SparkSession

from orca_core import Lake, tables
from orca_core.commit import spark_source

WORKER_HOSTS = ["127.0.0.1", "127.0.0.2"]
"""Spark starts a speculative attempt only on another host than the original's."""
CONFIGURATION = {
    "spark.driver.host": "127.0.0.1",
    "spark.driver.bindAddress": "127.0.0.1",
    "spark.executor.memory": "512m",
    "spark.eventLog.enabled": "true",
    "spark.eventLog.compress": "false",
    "spark.eventLog.rolling.enabled": "false",
    "spark.log.level": "WARN",
    "spark.master.rest.enabled": "false",
    "spark.speculation": "true",
    "spark.speculation.efficiency.enabled": "false",
    "spark.speculation.multiplier": "1",
    "spark.speculation.quantile": "0.5",
    "spark.ui.enabled": "false",
}
TIMEOUT_SECONDS = 200


def wait_for_second_attempt(directory):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (directory / "second").exists():
        assert time.monotonic() < deadline, "no speculative attempt started"
        time.sleep(0.05)


def kill_python_worker(_):
    os.kill(os.getpid(), signal.SIGKILL)


def kill_executor(directory):
    executor = next(parent for parent in psutil.Process().parents() if parent.name() == "java")
    assert "org.apache.spark.executor.CoarseGrainedExecutorBackend" in executor.cmdline()
    executor.kill()
    kill_python_worker(directory)


def run_task_with_fault(fault, directory, write, rows):
    """The first attempt of partition 1 to have written its files has the fault."""
    result = spark_source._run_task(write, rows)
    if TaskContext.get().partitionId() == 1:
        try:
            directory.mkdir()
        except FileExistsError:
            (directory / "second").touch()
        else:
            fault(directory)
    return result


def copy_with_fault(session, lake, fault):
    dataset = f"lake.{fault.__name__}"
    run_task = partial(run_task_with_fault, fault, Path.cwd() / fault.__name__)
    with (
        lake.run(fault.__name__) as run,
        run.step("copy", reads=["raw.source"], writes=[dataset]) as ctx,
        mock.patch.object(spark_source, "_run_task", run_task),
    ):
        tables.append(ctx, dataset, tables.scan(ctx, "raw.source").to_spark(session, 2))


def start_cluster():
    """Runs the master and the workers in the driver's JVM. Each executor has its own."""
    directories = dict.fromkeys(["spark.local.dir", "spark.eventLog.dir"], str(Path.cwd()))
    configuration = SparkConf().setAll((CONFIGURATION | directories).items())
    gateway = launch_gateway(configuration)
    java = gateway.jvm

    def start_endpoint(name, *arguments):
        module = getattr(getattr(java, f"org.apache.spark.deploy.{name}$"), "MODULE$")
        return module.startRpcEnvAndEndpoint(*arguments)

    settings = java.org.apache.spark.SparkConf()
    master_url = (
        start_endpoint("master.Master", "127.0.0.1", 0, 0, settings)._1().address().toSparkURL()
    )
    master_urls, none = gateway.new_array(java.String, 1), java.scala.Option.empty()
    master_urls[0] = master_url
    for host in WORKER_HOSTS:
        directory = str(Path.cwd() / host)
        start_endpoint(
            "worker.Worker", host, 0, 0, 1, 512, master_urls, directory, none, settings, none
        )
    return SparkSession(SparkContext(master_url, "faults", conf=configuration, gateway=gateway))


def find_listening_hosts():
    processes = psutil.Process().children(recursive=True)
    connections = (item for process in processes for item in process.net_connections())
    return {item.laddr.ip for item in connections if item.status == psutil.CONN_LISTEN}


if __name__ == "__main__":
    with start_cluster() as spark, Lake(sys.argv[1]) as opened:
        copy_with_fault(spark, opened, wait_for_second_attempt)
        assert find_listening_hosts() == set(WORKER_HOSTS)
        copy_with_fault(spark, opened, kill_python_worker)
        copy_with_fault(spark, opened, kill_executor)
