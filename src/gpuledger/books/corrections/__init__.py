"""Credits, refunds and reassignments, by which an admin corrects a bill."""
