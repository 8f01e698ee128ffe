"""Taking a snapshot of a value at the call, and reading it later, on another thread.

All device work is issued by the calling thread, on the tensor's device and its current stream. The
worker only ever reads host memory, and asks events whether they have finished.
"""
