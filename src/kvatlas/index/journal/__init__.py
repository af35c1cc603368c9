"""This package writes journals and dumps, from which another index recovers a worker's blocks."""
