"""The commands that deliver what a run lacks, for our warnings to quote."""

import os
from typing import Any

from asynclog.runtime.shell import command_line


def sync_advice(run: Any) -> str:
    """For what is in the run's file, but perhaps not on the server."""
    directory = os.path.abspath(run.settings.sync_dir)
    command = command_line(["wandb", "sync", "--include-online", directory])
    return f"to upload what wandb has on disk, run\n    {command}\n"


def replay_arguments(run: Any, *, native: bool) -> list[str]:
    """What follows the file in `asynclog replay`."""
    if run.disabled:
        return []
    path = filter(None, (run.entity, run.project or "uncategorized", run.id))
    options = {"--offline": run.offline, "--native-step": native}
    return [f"wandb:{'/'.join(path)}", *(option for option in options if options[option])]
