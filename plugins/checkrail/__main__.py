from checkrail.cli import main

main(prog_name="checkrail")
