"""The MLflow sink."""

from asynclog.sinks.mlflow.sink import MLflow

__all__ = ["MLflow"]
