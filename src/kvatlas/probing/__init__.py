"""Probe requests that show from outside whether two callers share a server's prefix cache.

The audit, the gateway's canaries and the doctor all use this package.
"""
