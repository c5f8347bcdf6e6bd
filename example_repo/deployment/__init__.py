"""Configuration files to copy into a deployment."""
