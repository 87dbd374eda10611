"""The one way in: read, align by label and code, on the host. What leaves here is checked arrays."""
