from flowsim.cli import app

app(prog_name="flowsim")
