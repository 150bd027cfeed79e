"""From checked batches of a user's rows to committed days."""
