"""Where a client's store is, and making a local one again. The stores' private names are here."""

import os
from pathlib import Path
from typing import Any

from asynclog.sinks.urls import without_passwords


class Store:
    """The one behind a client, as it is when this is made."""

    def __init__(self, client: Any) -> None:
        self.backend = backend = client._tracking_client.store
        self.public_uri = without_passwords(str(client.tracking_uri))  # good in any directory
        self.path: str | None = None  # of a local store
        url = getattr(getattr(backend, "engine", None), "url", None)
        if url is not None and url.drivername == "sqlite" and os.path.isfile(url.database or ""):
            self.path = os.path.abspath(url.database)
            self.public_uri = f"sqlite:///{self.path}"
        elif hasattr(backend, "root_directory"):
            self.path = os.path.abspath(backend.root_directory)
            self.public_uri = Path(self.path).as_uri()
        self._identity = self._identify()

    def restore(self) -> bool:
        """If a local store's file or directory was taken away, start an empty one there."""
        if self.path is None or self._identify() == self._identity:
            return False
        backend = self.backend
        os.makedirs(os.path.dirname(self.path), exist_ok=True)
        # A store's constructor creates what is missing. MLflow's clients keep the old object.
        if hasattr(backend, "engine"):
            backend.engine.dispose()  # its connections are to the old file
            type(backend)(backend.db_uri, backend.artifact_root_uri)
        else:
            type(backend)(backend.root_directory, backend.artifact_root_uri)
        self._identity = self._identify()
        return True

    def _identify(self) -> int | None:
        return os.stat(self.path).st_ino if self.path and os.path.exists(self.path) else None
