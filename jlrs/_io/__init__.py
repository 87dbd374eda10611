"""Files: the archive that all share, and what each kind of result keeps in it."""
