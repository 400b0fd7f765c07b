"""What served models cost for each token, and who called them."""
