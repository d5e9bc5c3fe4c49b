"""The folders in which a key-value module keeps its files, for as long as it lives."""

import os
import shutil
import tempfile

from fbgemm_jit.embedding import TableBatchedEmbedding


class Scratch:
    """Makes a new folder in each of some directories, so that no run finds another's rows."""

    def __init__(self, directories: str, is_needed: bool) -> None:
        self.tables: TableBatchedEmbedding | None = None
        self._process, self._folders = os.getpid(), []
        for directory in directories.split(",") if is_needed else ():
            os.makedirs(directory, exist_ok=True)
            self._folders.append(tempfile.mkdtemp(prefix="tables-", dir=directory))

    def path(self, table: int) -> str | None:
        """Gives the path of a table's file, or None if the tables are in memory."""
        folders = self._folders
        return os.path.join(folders[table % len(folders)], f"{table}.table") if folders else None

    def remove(self) -> None:
        """Closes the tables, and deletes the folders."""
        if os.getpid() == self._process:  # and not a forked worker
            try:
                if self.tables is not None:
                    self.tables.close()
            finally:
                for folder in self._folders:
                    shutil.rmtree(folder, ignore_errors=True)
