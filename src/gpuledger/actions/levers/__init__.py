"""The levers: small adapters that each make one kind of change in a scheduler, and take it back."""
