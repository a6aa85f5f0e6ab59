"""What `number_match` is made of: finding a text's final answer, and comparing it mathematically."""
