"""Which training sample comes when, and reading it."""
