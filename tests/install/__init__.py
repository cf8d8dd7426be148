"""samefeed, built and installed as its users do it. `make test-install` runs these."""
