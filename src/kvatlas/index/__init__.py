"""Which worker holds which blocks, from the workers' own events."""

from kvatlas.index.answers import Counts, Hit, Match, Status, View
from kvatlas.index.index import Index

__all__ = ["Counts", "Hit", "Index", "Match", "Status", "View"]
