"""Each pass is a function from graph to graph."""
