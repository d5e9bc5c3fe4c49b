"""What `scripts/check-toolchains` runs beside the ordinary tests."""
