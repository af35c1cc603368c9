"""`kvatlas doctor`: testing each link from a worker's cache to a prediction."""
