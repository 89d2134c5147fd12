"""Several whole pools on Ray Serve, behind one server."""
