from cgraph.cli.main import main

main(prog_name="cgraph")
