"""Says why each team's statement differs from that of the month before."""
