"""Second stage, on the worker: what one rank learns from its own values."""
