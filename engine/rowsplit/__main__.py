"""`python -m rowsplit` is the `rowsplit` command."""

from rowsplit.cli.main import main

main()
