"""Runs each benchmark at a tiny size. Nothing here asserts a time."""

import subprocess
import sys

# Jobs that start servers or processes take seconds at any size, so they are only imported.
ARGUMENTS = {
    "compare": "--rows 2000 --repeats 1 --job unpartitioned --job append",
    "connections": "--help",
    "contention": "--help",
    "features": "--rows 5000 --repeats 1 --feature delete",
    "growth": "--days 1 --repeats 1 --part writing",
    "interfaces": "--data flights --days 1 --repeats 1 --job small --without resource",
    "lineage": "--commits 1000 --databases sqlite",
    "requests": "--help",
    "staleness": "--help",
    "streams": "--help",
    "upkeep": "--hours 4 --rows 10 --every 2",
}


# One process runs them all, since imports would take most of the time.
SCRIPT = """
import contextlib, importlib, io, sys

for command in sys.argv[1:]:
    sys.argv = command.split()
    with contextlib.redirect_stdout(io.StringIO()) as output:
        try:
            importlib.import_module(f"benchmarks.{sys.argv[0]}").main()
        except SystemExit as error:
            assert not error.code, command
    if output.getvalue():
        print(sys.argv[0], flush=True)
"""


def test_benchmarks_print_results(pytestconfig):
    commands = [f"{name} {arguments}" for name, arguments in ARGUMENTS.items()]
    process = subprocess.run(
        [sys.executable, "-c", SCRIPT, *commands],
        cwd=pytestconfig.rootpath,
        capture_output=True,
        text=True,
    )
    assert process.stdout.split() == list(ARGUMENTS), process.stderr[-3000:]


def test_every_benchmark_command_is_listed(pytestconfig):
    paths = (pytestconfig.rootpath / "benchmarks").glob("*.py")
    assert {path.stem for path in paths if "\ndef main(" in path.read_text()} == set(ARGUMENTS)
