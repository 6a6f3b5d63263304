"""Effects that several sites share: those of groups, and a field in space."""
