"""Clips with labels, a file for each dataset's layout."""
