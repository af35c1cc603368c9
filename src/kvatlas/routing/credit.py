"""What a hit is worth to routing."""

TIER_CREDIT = (0.75, 0.25, 0.2)
"""For a token on the host, on disk and in external storage, where one on the device has 1."""


def credit(cached: int, loaded: tuple[int, int, int]) -> int:
    """In tokens that need no work. `loaded` says how many of `cached` are on each slower tier."""
    if not any(loaded):
        return cached
    return cached - int(sum((1 - c) * n for c, n in zip(TIER_CREDIT, loaded, strict=True)))
