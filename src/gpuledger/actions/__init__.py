"""Acts on what the ledger finds: a policy warns, waits, checks again, pulls a lever, and keeps a record."""
