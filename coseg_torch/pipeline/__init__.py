"""Scheduling and I/O for the stages of a run: indexing, training, retrieval and inference."""
