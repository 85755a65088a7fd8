"""One module per export format, each with `write(pipeline, folder)`."""
