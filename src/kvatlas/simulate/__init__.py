"""`kvatlas simulate`: our own cache, scheduler, index and router, on a simulated clock."""
