"""Readers for videos, image directories, bags and tables, and the synthetic scene."""
