"""Tables of sources and positions: reading them, matching them, and writing ours."""
