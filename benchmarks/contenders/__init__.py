"""The timed functions. `harness.run_contender` calls each in a new process; each returns a JSON-serialisable dict."""
