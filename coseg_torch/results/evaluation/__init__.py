"""Metrics, and the scoring of a result against ground truth."""
