"""Code common to all nodes: parameters, diagnostics, subscriptions, start-up and shutdown."""
