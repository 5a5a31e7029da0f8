"""`python -m hpcflow_cli` is the `hpcflow` command."""

from hpcflow_cli.main import main

if __name__ == "__main__":
    main()
