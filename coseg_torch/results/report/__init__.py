"""The self-contained HTML pages of a result."""
