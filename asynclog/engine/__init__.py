"""Puts the stages together, runs them on the worker thread, and waits for them."""
