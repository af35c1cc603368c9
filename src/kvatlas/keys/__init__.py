"""This package computes block hashes, with one module for each system's hash function.

The index uses Dynamo's function. The modules import cbor2, blake3 and xxhash only inside the
functions that need them, so that an engine can use the library without installing those packages.
"""

from kvatlas.keys import llmd, sglang, trtllm, vllm
from kvatlas.keys.dynamo import SaltScheme, block_hashes, sequence_hashes

__all__ = ["SaltScheme", "block_hashes", "llmd", "sequence_hashes", "sglang", "trtllm", "vllm"]
