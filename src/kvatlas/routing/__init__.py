"""Admitting requests, choosing a worker for each, and explaining what it then missed.

Nothing here does I/O or reads a clock. The gateway and the simulator drive the same `Admission` and
`Router`, and pass in their own time.
"""
