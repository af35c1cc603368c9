"""`kvatlas simulate` runs the real cache, scheduler, index and router on a simulated clock."""
