"""Block hashes: the index's own, which are Dynamo's, and a module for each other system's."""

from kvatlas.keys import llmd, sglang, trtllm, vllm
from kvatlas.keys.dynamo import SaltScheme, block_hashes, sequence_hashes

__all__ = ["SaltScheme", "block_hashes", "llmd", "sequence_hashes", "sglang", "trtllm", "vllm"]
