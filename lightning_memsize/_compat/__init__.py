"""Every private torch and Lightning name that the package uses, each with its reason.

tests/compat has a test for each that fails when it changes. Names are looked up when called, not on import, so a
release that drops one costs the user a partial estimate and a warning, never an ImportError.
"""
