"""This package copies data to and from an accelerator without waiting for it.

The calling thread issues all device work, on the tensor's device and its current stream. The worker
thread only reads host memory, and asks events whether they have finished.
"""

from asynclog.device import forks  # noqa: F401 (it registers its hooks)
