"""Graph passes, the loop IR and fusion. Nothing here knows a device's API."""
