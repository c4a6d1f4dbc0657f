"""The asv suites. asv imports every file in its folder, so they have one to themselves."""
