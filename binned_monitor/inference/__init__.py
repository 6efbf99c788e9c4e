"""Chooses the columns that the user has not named: from the schema, for "*", and to suggest."""
