"""The OpenAI API over one scheduler. Only `rowsplit serve` imports it, and only once it runs."""
