"""One module per command. Each imports large libraries only in `run`, so that `--help` is fast."""
