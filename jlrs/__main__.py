"""`python -m jlrs`."""

from jlrs._cli import main

raise SystemExit(main())
