"""Readers of the formats in which users keep documents."""
