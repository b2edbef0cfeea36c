"""Our speed beside the peers' and the floor. docs/speed.md gives the method."""
