from orca_core.cli import main

main(prog_name="orca")
