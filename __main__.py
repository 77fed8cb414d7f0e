"""Runs the command as `python -m cgraph`."""

from cgraph.cli.main import main

main(prog_name="cgraph")
