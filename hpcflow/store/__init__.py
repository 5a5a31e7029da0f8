"""Results and checkpoints on disk, by key, in open formats. Nothing is trusted until its checksum matches."""

from hpcflow.store.cleaning import Garbage, collect
from hpcflow.store.files import (
    Check,
    CorruptError,
    StoreError,
    adopt_file,
    read_array,
    replacing,
    verify,
    write_array,
    writing,
)
from hpcflow.store.folders import adopt_folder, verify_folder
from hpcflow.store.hashes import Hashes
from hpcflow.store.locks import Locks
from hpcflow.store.reads import Reads, stamp
from hpcflow.store.store import Entry, Store

__all__ = [
    "Check",
    "CorruptError",
    "Entry",
    "Garbage",
    "Hashes",
    "Locks",
    "Reads",
    "Store",
    "StoreError",
    "adopt_file",
    "adopt_folder",
    "collect",
    "read_array",
    "replacing",
    "stamp",
    "verify",
    "verify_folder",
    "write_array",
    "writing",
]
