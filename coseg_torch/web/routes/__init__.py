"""The HTTP routes of the review page."""
