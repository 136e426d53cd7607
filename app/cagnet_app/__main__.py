from cagnet_app.cli.main import run_program

run_program()
