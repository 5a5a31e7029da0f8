"""MPI's scatter for secrets, such as the cluster's key, with which anyone could run code on its workers.

MPI does not encrypt. So each rank sends rank 0 a new public key, and gets its value encrypted with a key that only
those two can derive.
"""

from __future__ import annotations

import pickle
from base64 import urlsafe_b64encode
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from cryptography.fernet import Fernet
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm


def encrypted_scatter(comm: Intracomm, values: Sequence[object]) -> Any:
    """This rank's value, of the `values` that rank 0 gives."""
    private = X25519PrivateKey.generate()
    own, sealed = private.public_key().public_bytes_raw(), None
    if publics := comm.gather(own):
        pairs = zip(publics, values, strict=True)
        sealed = [(own, _cipher(private, public).encrypt(pickle.dumps(value))) for public, value in pairs]
    public, token = comm.scatter(sealed)
    return pickle.loads(_cipher(private, public).decrypt(token))


def _cipher(private: X25519PrivateKey, public: bytes) -> Fernet:
    shared = private.exchange(X25519PublicKey.from_public_bytes(public))
    return Fernet(urlsafe_b64encode(HKDF(SHA256(), 32, salt=None, info=b"hpcflow scatter").derive(shared)))
