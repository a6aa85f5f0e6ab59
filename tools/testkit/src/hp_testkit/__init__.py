"""Test helpers. `ranks` needs only torch; `tiny` and `oracle` need transformers."""
