"""The front ends, which carry requests and answers for the pipeline."""
