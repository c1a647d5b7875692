"""`python -m bach_jax` is `bach-jax`."""

from bach_jax.cli.main import main

raise SystemExit(main())
