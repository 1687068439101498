from duly.cli import main

main(prog_name="duly")
