"""The process around a logger: threads, warnings, the terminal, exit and fork."""
