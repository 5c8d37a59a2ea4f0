"""Published tracking methods and user plug-ins, behind the `Tracker` interface."""
