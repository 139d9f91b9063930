"""A self-contained HTML report of one run, or of several side by side. It has no scripts and needs no network."""
