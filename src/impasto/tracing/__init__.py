"""What explains a request: its id on each log line, its one summary line, and its spans."""
