"""Writers for tables, bags, videos, overlays and plots."""
