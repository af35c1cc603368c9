"""`kvatlas doctor` tests each link from a worker's cache to a prediction."""
