"""The typed configuration and the recipes."""
