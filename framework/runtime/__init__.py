"""What running needs on any back end: scopes, places, kernels and the reference interpreter."""
