"""Pieces that several operations share."""
