"""`kvatlas worker`: a small CPU engine on `kvatlas.cache`, with the face of vLLM."""
