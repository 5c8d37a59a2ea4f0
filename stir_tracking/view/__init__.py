"""`stir view`: an HTTP server on loopback, and the page in static/."""
