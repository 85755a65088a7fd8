"""One module per export format, each with `write(run, folder)`."""
