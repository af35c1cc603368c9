"""Block hashes, as the index and Dynamo's clients compute them."""

from kvatlas.keys.dynamo import SaltScheme, block_hashes, sequence_hashes

__all__ = ["SaltScheme", "block_hashes", "sequence_hashes"]
