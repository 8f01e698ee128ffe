"""Deals with the process around a logger: threads, warnings, the terminal, exit and fork."""
