"""First stage, on the user's thread: check a call, take its snapshot, and queue a record of it."""
