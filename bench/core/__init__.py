"""The protocols, records and rules that all parts share. No tensor library is imported here."""
