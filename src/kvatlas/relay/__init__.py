"""`kvatlas relay`: a journal beside an unmodified engine."""
