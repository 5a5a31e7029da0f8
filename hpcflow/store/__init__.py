"""Results and checkpoints on disk, by key, in open formats. Nothing is trusted until its checksum matches."""

from hpcflow.store.cleaning import Garbage, find_garbage
from hpcflow.store.files import (
    Checksum,
    CorruptError,
    StoreError,
    adopt_file,
    read_array,
    remove_path,
    replacing,
    verify,
    write_array,
    writing,
)
from hpcflow.store.folders import adopt_folder, verify_folder
from hpcflow.store.hashes import FileHashes
from hpcflow.store.locks import FileLocks, locked
from hpcflow.store.store import Entry, Store, digest
from hpcflow.store.undeclared_inputs import UndeclaredInputs, stamp

__all__ = [
    "Checksum",
    "CorruptError",
    "Entry",
    "FileHashes",
    "FileLocks",
    "Garbage",
    "Store",
    "StoreError",
    "UndeclaredInputs",
    "adopt_file",
    "adopt_folder",
    "digest",
    "find_garbage",
    "locked",
    "read_array",
    "remove_path",
    "replacing",
    "stamp",
    "verify",
    "verify_folder",
    "write_array",
    "writing",
]
