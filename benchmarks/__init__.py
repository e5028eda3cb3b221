"""Accuracy, speed and memory. Run each module from the checkout, as in `python -m benchmarks.speed --help`."""
