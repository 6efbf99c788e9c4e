"""The checks that make the verdict. They return records; report/ writes the sentences."""
