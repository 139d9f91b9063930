"""File formats that several recipes read and write."""
