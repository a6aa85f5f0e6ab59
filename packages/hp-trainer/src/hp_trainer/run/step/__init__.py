"""What the loop does between an algorithm's backward pass and the next step: measure, judge and update."""
