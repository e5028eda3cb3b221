"""The server-side state of the review page."""
