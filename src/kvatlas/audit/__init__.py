"""`kvatlas audit` tests from outside whether a server's callers can hit each other's cache."""
