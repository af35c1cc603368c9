"""From the body of a request to the tokens that an engine will see."""
