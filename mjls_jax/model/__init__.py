"""The pytrees that describe a problem, and their input checks."""
