"""`ccr-serve`: an HTTP API and a page, built on the public runtime API alone."""
