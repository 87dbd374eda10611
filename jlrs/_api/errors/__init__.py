"""One interface to how sure a fit is, and its two sources."""
