from u3d_pyro.cli.main import run

run()
