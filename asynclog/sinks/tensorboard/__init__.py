"""The TensorBoard sink."""

from asynclog.sinks.tensorboard.sink import TensorBoard, is_summary_writer

__all__ = ["TensorBoard", "is_summary_writer"]
