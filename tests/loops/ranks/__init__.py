"""The scenarios that two ranks run. Importing a file adds its own to `support.SCENARIOS`."""
