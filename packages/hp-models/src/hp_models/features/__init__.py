"""What only some models or runs have: mixture-of-experts routers, MTP modules and vision towers."""
