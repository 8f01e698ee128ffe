"""Adapters for training frameworks. Each imports its framework, and uses only the public API."""
