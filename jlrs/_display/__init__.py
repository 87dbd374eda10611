"""Text, HTML and progress, for people."""
