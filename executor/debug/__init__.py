"""Looking into a run: listings, profiles, and the sources of wrong numbers."""
