"""`kvatlas relay` runs beside an unmodified engine, and keeps a journal of its KV events."""
