"""Hardware faults: which are open, whom they hurt, and how reliable the fleet is."""
