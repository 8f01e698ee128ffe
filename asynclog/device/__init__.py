"""Getting bytes off an accelerator without waiting for it.

All device work is issued by the calling thread, on the tensor's device and its current stream. The
worker only ever reads host memory, and asks events whether they have finished.
"""

from asynclog.device import forks  # noqa: F401 (it registers its hooks)
